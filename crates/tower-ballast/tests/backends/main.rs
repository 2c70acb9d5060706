//! What the HTTP stack makes of particular backends' replies, scripted and on paused time.

mod error_bodies;
mod script;
