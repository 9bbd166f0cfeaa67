//! Workloads in C libraries.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

#[cfg(feature = "leakhound")]
leakhound::track_malloc!();

#[link(name = "libxml2.so.2", kind = "dylib", modifiers = "+verbatim")]
unsafe extern "C" {
    fn xmlParseDoc(text: *const c_char) -> *mut c_void;
    fn xmlFreeDoc(document: *mut c_void);
}

#[link(name = "libsqlite3.so.0", kind = "dylib", modifiers = "+verbatim")]
unsafe extern "C" {
    fn sqlite3_open(path: *const c_char, database: *mut *mut c_void) -> c_int;
    fn sqlite3_exec(
        database: *mut c_void,
        sql: *const c_char,
        _: *const (),
        _: *const (),
        _: *const (),
    ) -> c_int;
    fn sqlite3_close(database: *mut c_void) -> c_int;
}

pub fn libxml(rounds: usize) {
    let items = String::from_iter(
        (0..2000).map(|n| format!("<item id='{n}'><name>item {n}</name></item>")),
    );
    let text = CString::new(format!("<list>{items}</list>")).unwrap();
    // SAFETY: the text is a C string, and each document is freed once.
    (0..rounds).for_each(|_| unsafe { xmlFreeDoc(xmlParseDoc(text.as_ptr())) });
}

pub fn sqlite(rows: usize) {
    let mut database = null_mut();
    let inserts = (0..rows).map(|n| format!("insert into t values ({n}, 'row {n}')"));
    // SAFETY: the texts are C strings, and the database is open in between.
    unsafe {
        assert_eq!(sqlite3_open(c":memory:".as_ptr(), &raw mut database), 0);
        for sql in ["create table t (a, b)".to_owned()].into_iter().chain(inserts) {
            assert_eq!(
                sqlite3_exec(database, CString::new(sql).unwrap().as_ptr(), null(), null(), null()),
                0
            );
        }
        sqlite3_close(database);
    }
}
