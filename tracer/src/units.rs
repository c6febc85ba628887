//! Times and sizes, as people type them.

use std::time::Duration;

/// Seconds, or a number with the unit `s`, `m` or `h`.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let in_unit = |(unit, size)| Some((text.strip_suffix(unit)?, size));
    let (number, size) = [('s', 1.0), ('m', 60.0), ('h', 3600.0)]
        .into_iter()
        .find_map(in_unit)
        .unwrap_or((text, 1.0));
    let duration = number
        .trim()
        .parse::<f64>()
        .ok()
        .and_then(|number| Duration::try_from_secs_f64(number * size).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or("give a time above zero, such as 90, 0.5 or 10m".into())
}

/// A size that fits in memory.
pub fn bytes(text: &str) -> Result<u64, String> {
    size(text)
        .filter(|size| (1..=8 << 30).contains(size))
        .ok_or("give a whole size from 1 to 8G, such as 512, 64K or 128M".into())
}

pub fn size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_uppercase();
    let text = text.trim_end_matches('B').trim_end_matches('I');
    let unit = [('K', 10), ('M', 20), ('G', 30), ('T', 40)]
        .into_iter()
        .find_map(|(unit, shift)| Some((text.strip_suffix(unit)?, shift)));
    let (number, shift) = unit.unwrap_or((text, 0));
    number.trim().parse::<u64>().ok()?.checked_mul(1 << shift)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_as_people_type_them() {
        for (text, expected) in
            [("90", 90.0), (" 0.5 ", 0.5), ("30s", 30.0), ("10m", 600.0), ("2 h", 7200.0)]
        {
            assert_eq!(seconds(text), Ok(Duration::from_secs_f64(expected)));
        }
        for text in ["", "0", "-1", "1,5", "nan", "inf", "5ms", "1e99"] {
            assert!(seconds(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_as_people_type_them() {
        assert_eq!(
            ["8", "64k", "128M", "1 GiB", "2KB"].map(|text| bytes(text).unwrap()),
            [8, 65536, 1 << 27, 1 << 30, 2048]
        );
        assert!(["", "0", "1.5M", "-1", "9G", "1,024"].iter().all(|text| bytes(text).is_err()));
    }
}
