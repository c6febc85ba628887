//! Folds styled text between words, to fit a terminal.

use super::plain;

/// What goes on from an unindented line, or in too little room, is indented this much more.
const HANG: usize = 2;
/// Text goes on under its own start only if that leaves it this much room.
const LEAST_ROOM: usize = 44;

pub fn lines(styled: &str, columns: usize) -> String {
    styled.split('\n').map(|one| line(one, columns)).collect::<Vec<_>>().join("\n")
}

fn line(styled: &str, columns: usize) -> String {
    let indent = indent(&plain(styled), columns);
    let (mut folded, mut column) = (String::new(), 0);
    for word in words(styled) {
        let shown = plain(word);
        let width = shown.trim_end().chars().count();
        if width > 0 && column > indent && column + width > columns {
            folded.truncate(folded.trim_end().len());
            folded += &format!("\n{:indent$}", "");
            column = indent;
        }
        folded += word;
        column += shown.chars().count();
    }
    folded
}

/// A line such as `  fix:     text` goes on under its text.
fn indent(line: &str, columns: usize) -> usize {
    let margin = line.len() - line.trim_start_matches(' ').len();
    let under_text = line[margin..]
        .split_once(' ')
        .filter(|(_, rest)| rest.starts_with(' '))
        .map(|(_, rest)| line.chars().count() - rest.trim_start().chars().count());
    under_text.filter(|indent| indent + LEAST_ROOM <= columns).unwrap_or(margin + HANG)
}

/// Each with the space after it. A command in backticks is one word, so that it can be pasted.
fn words(line: &str) -> impl Iterator<Item = &str> {
    let (paired, mut quoted) = (line.matches('`').count().is_multiple_of(2), false);
    line.split_inclusive(move |c| {
        quoted ^= paired && c == '`';
        c == ' ' && !quoted
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::terminal::BOLD;

    #[test]
    fn text_goes_on_under_itself_and_commands_stay_whole() {
        let fix = format!(
            "  {BOLD}fix:    {BOLD:#} open the ports that the job needs, with `nft add rule x` or so\n"
        );
        assert_eq!(lines(&fix, 73), fix);
        assert_eq!(
            plain(&lines(&fix, 60)),
            "  fix:     open the ports that the job needs, with\n           `nft add rule x` or so\n"
        );
        assert_eq!(
            plain(&lines(&fix, 30)),
            "  fix:     open the ports that\n    the job needs, with\n    `nft add rule x` or so\n"
        );
    }

    proptest::proptest! {
        #[test]
        fn no_word_is_lost_or_split(text in "[ a-cé`\n]{0,200}", columns in 1..80usize) {
            let folded = lines(&text, columns);
            proptest::prop_assert!(folded.split_whitespace().eq(text.split_whitespace()));
        }
    }
}
