//! Man pages and shell completions, from the same definitions as `--help`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;

use super::Cli;

const NAME: &str = "ranksnoop";
/// Where each shell looks, under a `share` folder.
const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "ranksnoop"),
    (Shell::Fish, "fish/vendor_completions.d", "ranksnoop.fish"),
    (Shell::Zsh, "zsh/vendor-completions", "_ranksnoop"),
];

pub fn write(share: &Path) -> Result<()> {
    let write_all = || {
        let pages = share.join("man/man1");
        fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(Cli::command(), pages)?;
        COMPLETIONS.into_iter().try_for_each(|(shell, folder, file)| {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut public_commands(), NAME, &mut script);
            fs::create_dir_all(share.join(folder))?;
            fs::write(share.join(folder).join(file), script)
        })
    };
    write_all().with_context(|| format!("cannot write in {}. Name another folder", share.display()))
}

/// The generators would offer hidden subcommands too.
fn public_commands() -> Command {
    let all = Cli::command();
    Command::new(NAME)
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments())
        .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_public_command_has_a_page_and_completes() {
        let share = tempfile::tempdir().unwrap();
        write(share.path()).unwrap();
        for command in Cli::command().get_subcommands() {
            let (name, public) = (command.get_name(), !command.is_hide_set());
            let page = share.path().join(format!("man/man1/ranksnoop-{name}.1"));
            assert_eq!(page.exists(), public, "{name}");
            for (shell, folder, file) in COMPLETIONS {
                let script = fs::read_to_string(share.path().join(folder).join(file)).unwrap();
                assert_eq!(script.contains(name), public, "{name} in {shell}");
            }
        }
    }
}
