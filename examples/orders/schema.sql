-- The shop's tables. `tidelog relay init` adds its outbox.
CREATE TABLE customers (id bigint PRIMARY KEY, email text NOT NULL, orders bigint NOT NULL DEFAULT 0);
CREATE TABLE orders (id bigint PRIMARY KEY, customer bigint NOT NULL, cents bigint NOT NULL);

-- Billing's tables, which could as well be in another database. Only `billed_messages` keeps an order from getting two
-- invoices.
CREATE TABLE billed_messages (id text PRIMARY KEY, at timestamptz NOT NULL DEFAULT now());
CREATE TABLE invoices (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    order_id bigint NOT NULL,
    cents bigint NOT NULL
);

INSERT INTO customers (id, email) SELECT id, 'customer-' || id || '@example.com' FROM generate_series(0, 999) id;

-- No mail can reach this one.
UPDATE customers SET email = 'customer-7 at example.com' WHERE id = 7;
