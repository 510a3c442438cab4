//! Tidelog's storage: the bookie, and the writer, reader and recovery of segments.
