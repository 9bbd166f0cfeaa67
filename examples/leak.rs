//! The global allocator: a program that leaks a reference cycle, and is told so when it exits.
//!
//!     cargo run --example leak

use std::cell::RefCell;
use std::rc::Rc;

#[global_allocator]
static ALLOC: leakhound::Tracker = leakhound::Tracker::new();

#[derive(Default)]
struct Button {
    on_click: Vec<Box<dyn Fn()>>,
}

#[derive(Default)]
struct Window {
    close_button: Button,
    is_closed: bool,
}

fn link() {
    let window = Rc::new(RefCell::new(Window::default()));
    let me = window.clone();
    let close = Box::new(move || me.borrow_mut().is_closed = true);
    window.borrow_mut().close_button.on_click.push(close);
    // Or an optimised build could leave the allocations out.
    std::hint::black_box(&window);
}

fn main() {
    link();
}
