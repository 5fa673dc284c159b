//! Cuts output into lines.

/// Longer lines are split, so that a rank cannot make the launcher hold much.
const MAX_LINE_BYTES: usize = 64 << 10;
const TAIL_BYTES: usize = 8 << 10;
const LAST_LINES: usize = 10;

/// One stream of one rank. LF, CR and CRLF each end a line, and are passed on as they came.
#[derive(Default)]
pub struct Lines {
    partial: Vec<u8>,
    after_cr: bool,
}

impl Lines {
    /// The lines that `bytes` complete. They start with a bare LF if a CRLF was cut in two.
    pub fn feed(&mut self, tag: &str, bytes: &[u8]) -> Vec<u8> {
        let mut lines = Vec::new();
        for &byte in bytes {
            match byte {
                // A progress bar starts each drawing with CR, which has nothing to end.
                b'\r' if self.partial.is_empty() => continue,
                b'\n' if self.after_cr => lines.push(byte),
                b'\r' | b'\n' => self.end_line(tag, byte, &mut lines),
                _ => {
                    if self.is_full_before(byte) {
                        self.end_line(tag, b'\n', &mut lines);
                    }
                    self.partial.push(byte);
                }
            }
            self.after_cr = byte == b'\r';
        }
        lines
    }

    /// The last line, if nothing ended it.
    pub fn finish(mut self, tag: &str) -> Vec<u8> {
        if self.partial.is_empty() { Vec::new() } else { self.feed(tag, b"\n") }
    }

    /// Lets a UTF-8 character finish, so that text which was valid stays so.
    fn is_full_before(&self, byte: u8) -> bool {
        let continues_a_character = byte & 0xc0 == 0x80;
        self.partial.len() >= MAX_LINE_BYTES + if continues_a_character { 3 } else { 0 }
    }

    fn end_line(&mut self, tag: &str, ending: u8, lines: &mut Vec<u8>) {
        lines.extend_from_slice(tag.as_bytes());
        lines.append(&mut self.partial);
        lines.push(ending);
    }
}

/// The end of a stream, kept to explain a failure.
#[derive(Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        self.0.drain(..self.0.len().saturating_sub(TAIL_BYTES));
    }

    /// Those that are not blank.
    pub fn lines(&self) -> Vec<String> {
        let text = String::from_utf8_lossy(&self.0);
        let lines = text.split(['\r', '\n']).map(str::trim_end);
        lines.filter(|line| !line.is_empty()).map(String::from).collect()
    }

    /// The last few lines, or more if they are the end of a Python traceback.
    pub fn last_words(&self) -> Vec<String> {
        let mut lines = self.lines();
        let last_few = lines.len().saturating_sub(LAST_LINES);
        lines.split_off(self.traceback().map_or(last_few, |at| at.min(last_few)))
    }

    /// Where among its [`lines`](Self::lines) the last Python traceback starts.
    pub fn traceback(&self) -> Option<usize> {
        self.lines().iter().rposition(|line| line.ends_with("Traceback (most recent call last):"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tagged(input: &[u8], read_bytes: usize) -> Vec<u8> {
        let mut lines = Lines::default();
        let whole: Vec<_> =
            input.chunks(read_bytes).flat_map(|read| lines.feed("[3] ", read)).collect();
        [whole, lines.finish("[3] ")].concat()
    }

    #[test]
    fn lines_do_not_depend_on_how_reads_fall() {
        let input = b"a\n\nb\r\n\r\n\r10%\r20%\r\xff\0\nlast";
        let expected = b"[3] a\n[3] \n[3] b\r\n[3] \n[3] 10%\r[3] 20%\r[3] \xff\0\n[3] last\n";
        for read_bytes in 1..=input.len() {
            assert_eq!(tagged(input, read_bytes), expected);
        }
    }

    #[test]
    fn last_words_hold_a_whole_traceback() {
        let mut tail = Tail::default();
        tail.push("noise\n".repeat(30).as_bytes());
        assert_eq!(tail.last_words().len(), LAST_LINES);
        tail.push(
            format!("Traceback (most recent call last):\n{}", "frame\n".repeat(30)).as_bytes(),
        );
        assert_eq!(tail.last_words().len(), 31);
    }

    #[test]
    fn a_long_line_is_split_between_characters() {
        let input = "€".repeat(MAX_LINE_BYTES);
        let output = String::from_utf8(tagged(input.as_bytes(), 1000)).unwrap();
        let lines: Vec<_> = output.lines().map(|line| line.strip_prefix("[3] ").unwrap()).collect();
        assert!(lines.iter().all(|line| line.len() <= MAX_LINE_BYTES + 3));
        assert_eq!(lines.concat(), input);
    }
}
