//! Cuts one line of a host list into words.

/// A word, without its quotes.
pub struct Word {
    pub text: String,
    /// Whether it is the first, or follows a comma or a semicolon.
    pub leads: bool,
}

/// Blanks, commas and semicolons separate words, except within quotes or brackets. Blanks around
/// `=`, and after a final `:`, do not count. `#` starts a comment.
pub fn split(line: &str) -> Result<Vec<Word>, String> {
    let mut words: Vec<Word> = Vec::new();
    let (mut closer, mut apart, mut leads) = (None, true, true);
    for letter in line.chars() {
        let outside = closer.is_none();
        match letter {
            '#' if outside => break,
            ',' | ';' if outside => (apart, leads) = (true, true),
            _ if outside && letter.is_whitespace() => apart = true,
            '"' | '\'' if outside => closer = Some(letter),
            '"' | '\'' if closer == Some(letter) => closer = None,
            _ => {
                match words.last_mut() {
                    Some(word) if !apart || (!leads && joins(&word.text, letter)) => {
                        word.text.push(letter);
                    }
                    _ => words.push(Word { text: letter.into(), leads }),
                }
                (apart, leads) = (false, false);
                match letter {
                    '[' if outside => closer = Some(']'),
                    ']' if closer == Some(']') => closer = None,
                    _ => {}
                }
            }
        }
    }
    closer.map_or(Ok(words), |closer| Err(format!("a closing {closer} is missing")))
}

fn joins(word: &str, next: char) -> bool {
    matches!(next, '=' | ':')
        || word.ends_with('=')
        || (word.ends_with(':') && !word.ends_with("::"))
}
