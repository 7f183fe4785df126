//! Sends the same requests with and without the pacing core, to origins with random faults and
//! limits, and compares the results.

mod origin;
mod proxy;
mod reported;
mod tests;
mod workload;
