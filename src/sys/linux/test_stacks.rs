//! Calls the unwinder's tests on stacks that a cache of unwinds could get wrong.
#![allow(clippy::undocumented_unsafe_blocks, reason = "these are plain calls of the C library")]

use std::sync::OnceLock;

/// Learns which code is never unloaded, as the start of the tracker does. Only stacks in such code
/// are cached.
pub fn prepare() {
    super::modules::learn();
}

/// `unusual` is called where only the platform's unwinder can work, and `usual` elsewhere.
pub fn visit(usual: extern "C" fn(), unusual: extern "C" fn()) {
    // musl's return from a handler has no unwind data, so every unwinder just stops there.
    in_a_signal_handler(if cfg!(target_env = "gnu") { unusual } else { usual });
    #[cfg(target_env = "gnu")]
    on_a_thread_that_switches_stacks(usual, unusual);
    #[cfg(all(target_env = "gnu", target_arch = "x86_64"))]
    through_a_library_that_is_unloaded(usual);
    usual();
}

fn in_a_signal_handler(unusual: extern "C" fn()) {
    static CALLBACK: OnceLock<extern "C" fn()> = OnceLock::new();
    extern "C" fn handler(_: i32) {
        CALLBACK.get().unwrap()();
    }
    CALLBACK.set(unusual).unwrap();
    unsafe { libc::signal(libc::SIGUSR1, handler as *const () as usize) };
    (0..2).for_each(|_| assert_eq!(unsafe { libc::raise(libc::SIGUSR1) }, 0));
}

#[cfg(target_env = "gnu")]
fn on_a_thread_that_switches_stacks(usual: extern "C" fn(), unusual: extern "C" fn()) {
    let mut stack = vec![0_u8; 1 << 20];
    for _ in 0..2 {
        unsafe {
            let (mut own, mut other): (libc::ucontext_t, libc::ucontext_t) =
                (std::mem::zeroed(), std::mem::zeroed());
            libc::getcontext(&raw mut other);
            (other.uc_stack.ss_sp, other.uc_stack.ss_size, other.uc_link) =
                (stack.as_mut_ptr().cast(), stack.len(), &raw mut own);
            libc::makecontext(&raw mut other, unusual, 0);
            assert_eq!(libc::swapcontext(&raw mut own, &raw const other), 0);
        }
        usual();
    }
}

/// Two libraries come to be at one address, with the same return address in frames of two sizes.
#[cfg(all(target_env = "gnu", target_arch = "x86_64"))]
fn through_a_library_that_is_unloaded(usual: extern "C" fn()) {
    let folder = tempfile::tempdir().unwrap();
    let libraries = [200, 1000].map(|size| {
        let (source, library) = (folder.path().join("frame.c"), folder.path().join(format!("{size}.so")));
        let code = format!("void call(void (*back)(void)) {{ volatile char pad[{size}]; pad[0] = 0; back(); pad[0] = 1; }}");
        std::fs::write(&source, code).unwrap();
        let mut compiler = std::process::Command::new("cc");
        assert!(compiler.args(["-O2", "-shared", "-fPIC", "-o"]).args([&library, &source]).status().unwrap().success());
        std::ffi::CString::new(library.into_os_string().into_encoded_bytes()).unwrap()
    });
    let addresses = Vec::from_iter(libraries.iter().cycle().take(40).map(|path| unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        let call = libc::dlsym(library, c"call".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<extern "C" fn(extern "C" fn())>>(call)
            .unwrap()(usual);
        libc::dlclose(library);
        call
    }));
    assert!(addresses.windows(2).any(|pair| pair[0] == pair[1]));
}
