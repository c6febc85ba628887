//! A rank is given, or gives out, a name or an address that does not work.

pub mod address_family_mismatch;
pub mod dns_stall;
pub mod interface_advice;
pub mod loopback_advertised;
pub mod loopback_adverts;
pub mod loopback_cause;
pub mod loopback_listeners;
pub mod loopback_refusals;
pub mod name_unresolved;
pub mod no_interface;
mod resolver_advice;
pub mod stale_address;
pub mod unreachable_address;
