"""Real applications of Kafka, each with a `check` that runs it against a cluster."""
