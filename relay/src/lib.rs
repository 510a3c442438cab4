//! The outbox relay: publishes the rows that a service commits to a PostgreSQL table, and then deletes them.
//!
//! **The table is the only record of what is left to do.** A row is in it until a majority of bookies has its message,
//! and there is no cursor that could pass a row by. So after any crash the relay just starts again, and the worst that
//! it can do is to publish the last round once more, under the same message ids.
//!
//! The work goes in rounds, in `run`:
//!
//! | step | where |
//! |---|---|
//! | learn which rows are next: by id, or in order of commit from the write-ahead log | `source` |
//! | read as many of them as fit in memory | `outbox::read` |
//! | make sure that they are durable, and that no other relay has taken over | `lease` |
//! | publish them, so that no failure lets a row overtake an earlier one of its key | `round`, `publisher` |
//! | delete the confirmed ones, and set aside the refused ones and those behind them | `outbox::clear` |

mod error;
#[doc(hidden)]
pub mod fuzzing;
mod lease;
mod message;
mod metrics;
mod operator;
mod outbox;
mod postgres;
mod publisher;
mod round;
mod run;
mod source;

pub use crate::error::{Error, Result};
pub use crate::operator::{AsideRow, Operator, Slot, Status};
pub use crate::outbox::{BodyType, Layout, Mode, Name, init, init_sql};
pub use crate::postgres::Database;
pub use crate::run::{Config, run};
