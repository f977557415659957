//! The engine against servers on loopback. The contract that it shares with the fallback is tested from Python.

mod cancelling;
mod certificates;
mod checksums;
mod connections;
mod fuzz;
mod pages;
mod support;
