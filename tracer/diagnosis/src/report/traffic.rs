//! Bulk traffic for each pair of hosts.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::section::Section;
use crate::model::{Flow, Limit, Model};
use crate::rules::words;

const MOST_ROWS: usize = 8;

#[derive(Serialize, JsonSchema)]
pub struct TrafficRow {
    pub job: String,
    pub from: String,
    pub to: String,
    /// The one that the kernel's route takes.
    pub interface: Option<String>,
    /// Acknowledged payload.
    pub bytes: u64,
    /// Of payload, while sending.
    pub bits_per_second: f64,
    /// Of the time from the first bulk transfer to the last, from 0 to 1.
    pub share_sending: f64,
    pub retransmissions: u64,
    /// The connections that shared the load.
    pub flows: u32,
    pub limit: Limit,
}

pub fn rows(model: &Model) -> Vec<TrafficRow> {
    // Sampling misses the last moments of a connection, and its own counter does not.
    let mut acked = HashMap::new();
    for socket in model.sockets.iter().filter(|socket| {
        !model.flows.is_empty() && socket.found.is_none() && model.job_of_socket(socket).is_some()
    }) {
        let total: &mut u64 = acked
            .entry((socket.host, socket.local.ip(), socket.remote.map(|remote| remote.ip())))
            .or_default();
        *total = total.saturating_add(socket.bytes.acked);
    }
    let row = |flow: &Flow| {
        let (socket, totals) = (&model[flow.socket], &flow.totals);
        Some(TrafficRow {
            job: model[model.job_of_socket(socket)?].name.clone(),
            from: model[socket.host].name.clone(),
            to: words::place(model, model.far_place(socket)?),
            interface: totals.interface.clone(),
            bytes: totals
                .bytes
                .max(acked.get(&(socket.host, totals.from, Some(totals.to))).copied().unwrap_or(0)),
            bits_per_second: flow.rate().round(),
            share_sending: flow.share_sending(),
            retransmissions: totals.retransmissions,
            flows: totals.flows,
            limit: flow.limit(),
        })
    };
    model
        .flows
        .iter()
        .filter(|flow| flow.is_bulk() && !model[model[flow.socket].host].has(flow.totals.to))
        .filter_map(row)
        .collect()
}

/// The slowest pairs.
pub fn section(rows: &[TrafficRow]) -> Option<Section> {
    let mut slowest: Vec<_> = rows.iter().collect();
    slowest.sort_by(|a, b| a.bits_per_second.total_cmp(&b.bits_per_second));
    let cells = |row: &&TrafficRow| {
        let limit = match row.limit {
            Limit::Path => "path",
            Limit::Receiver => "receiver",
            Limit::Sender => "sender",
        };
        let interface = row.interface.clone().unwrap_or("?".into());
        vec![
            row.from.clone(),
            row.to.clone(),
            interface,
            words::size(row.bytes),
            words::rate(row.bits_per_second),
            words::percent(row.share_sending),
            row.retransmissions.to_string(),
            limit.into(),
        ]
    };
    let more = rows.len().checked_sub(MOST_ROWS).filter(|more| *more > 0);
    (!rows.is_empty()).then(|| Section {
        columns: vec!["from", "to", "by", "sent", "rate", "sending", "resent", "limit"],
        rows: slowest.iter().take(MOST_ROWS).map(cells).collect(),
        after: more
            .iter()
            .map(|more| {
                format!("and {} no slower, which --format json lists", words::count(*more, "pair"))
            })
            .collect(),
        ..Section::new("Traffic")
    })
}
