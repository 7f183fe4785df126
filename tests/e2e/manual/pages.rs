//! Reads the pages of the manual, and the examples in them.

use std::fs;
use std::path::PathBuf;

/// One command of a shell code block, or the whole of another code block.
pub struct Example {
    pub page: PathBuf,
    pub text: String,
}

pub fn list_pages() -> Vec<PathBuf> {
    let paths = fs::read_dir("docs").unwrap().map(|entry| entry.unwrap().path());
    let pages = paths.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    pages.chain(["README.md", "CHANGELOG.md"].map(PathBuf::from)).collect()
}

pub fn list_examples() -> Vec<Example> {
    let mut examples = Vec::new();
    for page in list_pages() {
        for block in fs::read_to_string(&page).unwrap().split("```").skip(1).step_by(2) {
            let texts = match block.split_once('\n').unwrap() {
                ("sh", script) => split_commands(script),
                (_, text) => vec![text.trim().into()],
            };
            examples.extend(texts.into_iter().map(|text| Example { page: page.clone(), text }));
        }
    }
    examples
}

/// Returns the text of an example that contains `substring`.
pub fn find_example(substring: &str) -> String {
    let mut texts = list_examples().into_iter().map(|example| example.text);
    let text = texts.find(|text| text.contains(substring));
    text.unwrap_or_else(|| panic!("no example contains {substring:?}"))
}

/// Lists the commands of `script` without comments, each after the `export` lines that precede it.
fn split_commands(script: &str) -> Vec<String> {
    let (mut commands, mut exports) = (Vec::new(), String::new());
    for line in script.replace("\\\n", "").lines() {
        let words = line.split_whitespace().take_while(|word| *word != "#");
        let command = Vec::from_iter(words).join(" ");
        if command.starts_with("export ") {
            exports += &format!("{command}\n");
        } else if !command.is_empty() {
            commands.push(format!("{exports}{command}"));
        }
    }
    commands
}
