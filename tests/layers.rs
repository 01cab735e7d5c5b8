//! Keeps modules in layers: each may import only those that come after it in its list.

use std::path::{Path, PathBuf};

const BINARY: &str = "main cli agent terminal server dashboard own admin mcp sources auth context keys web store \
                      config secrets tls files";
const CORE: &str = "lib router registry subscription shared callback reader store troubles ownership supervisor metrics failure_log model";
const MODEL: &str = "mod alert derived history listener subscription settings login dialect selector event catalog refusal progress \
                     budget failure error secret url scope count cursor key shape json limits time";

/// The first name of each path that begins with `prefix`, also within a group such as `crate::{a, b::c}`.
fn imports(code: &str, prefix: &str) -> Vec<String> {
    let first_name = |path: &str| path.trim().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let mut names = Vec::new();
    for rest in code.split(prefix).skip(1) {
        match rest.strip_prefix('{') {
            Some(group) => names.extend(group.split(';').next().unwrap().split(',').map(first_name)),
            None => names.push(first_name(rest)),
        }
    }
    names
}

fn files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// A file's code without its comments and tests. Tests may use any layer.
fn product_code(file: &Path) -> String {
    let text = std::fs::read_to_string(file).unwrap();
    let name = file.file_stem().unwrap().to_str().unwrap();
    let parent = ["mod.rs", "lib.rs", "main.rs"].map(|parent| std::fs::read_to_string(file.with_file_name(parent)));
    if parent.iter().flatten().any(|parent| parent.contains(&format!("#[cfg(test)]\nmod {name};"))) {
        return String::new();
    }
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    code.lines().filter(|line| !line.trim_start().starts_with("//")).collect()
}

/// The imports in `folder` that go against `order`. Its modules are named by `prefix` and then their name.
fn violations(folder: &str, prefix: &str, order: &str) -> Vec<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    let rank = |name: &str| order.split_whitespace().position(|listed| listed == name);
    let mut found = Vec::new();
    for file in files(&root).into_iter().filter(|file| file.extension().is_some_and(|extension| extension == "rs")) {
        let code = product_code(&file);
        let path = file.strip_prefix(&root).unwrap();
        let module = path.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        if rank(module).is_none() && !code.is_empty() {
            found.push(format!("{module} is in no layer"));
        }
        let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
        let relative = imports(&code, &"super::".repeat(depth.max(1)));
        for import in imports(&code, prefix).into_iter().chain(relative) {
            if rank(&import).is_some() && rank(&import) < rank(module) {
                found.push(format!("{} imports {import}", path.display()));
            }
        }
    }
    found
}

#[test]
fn each_module_imports_only_from_the_layers_below_it() {
    let crates = [("src", "crate::", BINARY), ("actors/src", "crate::", CORE)];
    for (folder, prefix, order) in crates.into_iter().chain([("actors/src/model", "crate::model::", MODEL)]) {
        assert_eq!(violations(folder, prefix, order), [""; 0], "in {folder}; docs/architecture.md shows the layers");
    }
}

#[test]
fn an_import_from_above_and_a_module_without_a_layer_are_noticed() {
    let swapped = BINARY.replace("server dashboard", "dashboard server").replace(" files", "");
    let found = violations("src", "crate::", &swapped);
    for expected in ["server/routes.rs imports dashboard", "files is in no layer"] {
        assert!(found.contains(&expected.into()), "{found:?}");
    }
}
