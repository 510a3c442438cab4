//! Tidelog's broker: partitions and the front doors.
