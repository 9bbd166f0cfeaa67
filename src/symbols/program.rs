//! The name of the running program.

/// The executable's name, without the hash that cargo gives a test's; and whether it had that.
pub fn program_name() -> (String, bool) {
    let path = std::env::current_exe().unwrap_or_default();
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    let is_hash =
        |hash: &str| hash.len() == 16 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    let plain = name.rsplit_once('-').filter(|(_, hash)| is_hash(hash)).map(|(plain, _)| plain);
    (plain.unwrap_or(&name).to_owned(), plain.is_some())
}
