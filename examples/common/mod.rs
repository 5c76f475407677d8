//! What the programs that serve a model share: its flags, the Hub, and starting an engine.

pub mod flags;
pub mod hardware;
pub mod hub;
pub mod launch;
pub mod messages;
pub mod ranks;
