//! The C library's functions that start a program. Each passes its call on, with a longer environment.
#![allow(clippy::missing_safety_doc, reason = "each has the contract of C's function")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null;
use std::sync::OnceLock;

use libc::{pid_t, posix_spawn_file_actions_t as Actions, posix_spawnattr_t as Attributes};

use crate::executable::Executable;
use crate::launch::{Additions, Start, bytes_of};
use crate::process::{Process, environ};
use crate::side_stack;
use crate::text::{Strings, Text};

type List = *const *const c_char;
type Exec = unsafe extern "C" fn(*const c_char, List, List) -> c_int;
type Spawn = unsafe extern "C" fn(
    *mut pid_t,
    *const c_char,
    *const Actions,
    *const Attributes,
    List,
    List,
) -> c_int;

/// The functions that ours hide.
struct Next {
    execve: Exec,
    execvpe: Exec,
    fexecve: unsafe extern "C" fn(c_int, List, List) -> c_int,
    posix_spawn: Spawn,
    posix_spawnp: Spawn,
    system: unsafe extern "C" fn(*const c_char) -> c_int,
    popen: unsafe extern "C" fn(*const c_char, *const c_char) -> *mut c_void,
}

/// They are looked up at the start, since that takes the loader's lock.
#[used]
#[unsafe(link_section = ".init_array")]
static LOOK_UP: extern "C" fn() = {
    extern "C" fn look_up() {
        next();
    }
    look_up
};

fn next() -> &'static Next {
    unsafe fn find<F>(name: &CStr) -> F {
        // SAFETY: glibc has the function, and the caller has given its type.
        unsafe { std::mem::transmute_copy(&libc::dlsym(libc::RTLD_NEXT, name.as_ptr())) }
    }
    static NEXT: OnceLock<Next> = OnceLock::new();
    // SAFETY: each field has the type of the function of its name.
    NEXT.get_or_init(|| unsafe {
        Next {
            execve: find(c"execve"),
            execvpe: find(c"execvpe"),
            fexecve: find(c"fexecve"),
            posix_spawn: find(c"posix_spawn"),
            posix_spawnp: find(c"posix_spawnp"),
            system: find(c"system"),
            popen: find(c"popen"),
        }
    })
}

fn own_environment() -> List {
    // SAFETY: it is read as C's own `execv` reads it.
    unsafe { environ }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Search {
    None,
    Path,
}

/// Calls `start` with the environment that the program should have. It returns 0 for success.
unsafe fn relay(
    (name, search): (*const c_char, Search),
    folder: Option<&[u8]>,
    [arguments, environment]: [List; 2],
    start: &dyn Fn(List) -> c_int,
) -> c_int {
    // SAFETY: the caller of the hook vouches for its strings and lists.
    let (name, arguments, entries, own) = unsafe {
        (
            bytes_of(name),
            Strings::new(arguments),
            Strings::new(environment),
            Strings::new(own_environment()),
        )
    };
    let prepare = || {
        let (process, name) = Process::current().zip(name)?;
        let executable = &match search {
            Search::None => Executable::open(name, folder),
            Search::Path => Executable::on_path(name, own.variable("PATH"), folder),
        }?;
        Some(Start { executable, arguments, environment: entries, folder }.prepare(process))
    };
    let (mut additions, mut pending) = (None, None);
    side_stack::run(&mut || (additions, pending) = prepare().unwrap_or_default());
    let outcome = match (&additions, entries.0.len()) {
        (Some(additions), ..250) => extended::<256>(entries, additions, start),
        (Some(additions), ..16_000) => extended::<16_384>(entries, additions, start),
        _ => start(environment),
    };
    if let Some(pending) = pending.as_ref().filter(|_| outcome != 0) {
        // SAFETY: it points at this thread's `errno`.
        unsafe {
            let error = *libc::__errno_location();
            pending.withdraw();
            *libc::__errno_location() = error;
        }
    }
    outcome
}

/// The list is on the stack, since memory that the child of a `vfork` maps stays in its parent.
#[inline(never)]
fn extended<const N: usize>(
    entries: Strings<'_>,
    additions: &Additions,
    start: &dyn Fn(List) -> c_int,
) -> c_int {
    let mut list = [null(); N];
    let all = entries.0.iter().copied().chain(additions.iter().map(|it| it.c_str().as_ptr()));
    list.iter_mut().zip(all).for_each(|(slot, entry)| *slot = entry);
    start(list.as_ptr())
}

/// Runs this program from its beginning, now as a launch.
pub unsafe fn start_again(arguments: List) {
    if let Some(process) = Process::current() {
        // SAFETY: the caller vouches for the arguments.
        unsafe { execv(process.executable.c_str().as_ptr(), arguments) };
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execve(path: *const c_char, arguments: List, environment: List) -> c_int {
    // SAFETY: the caller's contract is passed on.
    unsafe {
        relay((path, Search::None), None, [arguments, environment], &|it| {
            (next().execve)(path, arguments, it)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: *const c_char, arguments: List) -> c_int {
    // SAFETY: the caller's contract is passed on.
    unsafe { execve(path, arguments, own_environment()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvpe(name: *const c_char, arguments: List, environment: List) -> c_int {
    // SAFETY: the caller's contract is passed on.
    unsafe {
        relay((name, Search::Path), None, [arguments, environment], &|it| {
            (next().execvpe)(name, arguments, it)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(name: *const c_char, arguments: List) -> c_int {
    // SAFETY: the caller's contract is passed on.
    unsafe { execvpe(name, arguments, own_environment()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fexecve(file: c_int, arguments: List, environment: List) -> c_int {
    let path = Text::<48>::format(format_args!("/proc/thread-self/fd/{file}"));
    let path = path.as_ref().map_or(null(), |it| it.c_str().as_ptr());
    // SAFETY: the caller's contract is passed on.
    unsafe {
        relay((path, Search::None), None, [arguments, environment], &|it| {
            (next().fexecve)(file, arguments, it)
        })
    }
}

/// Where these actions take the child before it looks for its program. glibc has no call that tells,
/// and has laid them out like this since it first had such an action, in 2.29.
unsafe fn folder_after<'a>(actions: *const Actions) -> Option<&'a [u8]> {
    const CHDIR: c_int = 3;
    #[repr(C)]
    struct Action(c_int, *const c_char, [usize; 2]);
    #[repr(C)]
    struct Header(c_int, c_int, *const Action);
    // SAFETY: the header counts the actions, and one of this kind has a path.
    unsafe {
        let &Header(_, used, first) = actions.cast::<Header>().as_ref()?;
        let last = (0..used as usize).map(|at| &*first.add(at)).rfind(|it| it.0 == CHDIR)?;
        bytes_of(last.1)
    }
}

macro_rules! spawn_hook {
    ($name:ident, $search:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            child: *mut pid_t,
            name: *const c_char,
            actions: *const Actions,
            attributes: *const Attributes,
            arguments: List,
            environment: List,
        ) -> c_int {
            // SAFETY: the caller's contract is passed on.
            unsafe {
                let start = |it| (next().$name)(child, name, actions, attributes, arguments, it);
                relay((name, $search), folder_after(actions), [arguments, environment], &start)
            }
        }
    };
}

spawn_hook!(posix_spawn, Search::None);
spawn_hook!(posix_spawnp, Search::Path);

/// `system` and `popen` take no environment. So their shell becomes another, which has the relay.
/// No child of a `fork` may call them, so this may allocate.
unsafe fn through_a_second_shell(command: *const c_char) -> Option<CString> {
    let quoted = |text: &[u8]| {
        [b"'", &*Vec::from_iter(text.split(|&byte| byte == b'\'')).join(&br"'\''"[..]), b"' "]
            .concat()
    };
    // SAFETY: the caller vouches for the command, and the environment is read as `system` reads it.
    let (command, environment) = unsafe { (bytes_of(command)?, Strings::new(own_environment())) };
    let mut entries = None;
    side_stack::run(&mut || {
        let additions = Process::current().and_then(|it| it.additions_for_a_shell(environment));
        entries = additions.map(|all| all.map(|it| quoted(it.bytes())));
    });
    let [first, second] = entries?;
    CString::new(
        [b"export ", &*first, &second, b"; exec /bin/sh -c ", &quoted(command), b"sh"].concat(),
    )
    .ok()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn system(command: *const c_char) -> c_int {
    // SAFETY: the caller's contract is passed on.
    unsafe {
        (next().system)(through_a_second_shell(command).as_deref().map_or(command, CStr::as_ptr))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn popen(command: *const c_char, mode: *const c_char) -> *mut c_void {
    // SAFETY: the caller's contract is passed on.
    unsafe {
        (next().popen)(
            through_a_second_shell(command).as_deref().map_or(command, CStr::as_ptr),
            mode,
        )
    }
}
