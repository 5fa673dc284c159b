//! Text files as editors and spreadsheets save them.

/// Reads UTF-8, or UTF-16 with a byte order mark, and makes every line end with LF. A byte from
/// some other encoding becomes U+FFFD, which does no harm in a comment or a label.
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n")
}
