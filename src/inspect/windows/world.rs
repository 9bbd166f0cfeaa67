//! Stops every other thread, and learns its registers.

use std::marker::PhantomData;
use std::ops::Range;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};

use windows_sys::Win32::Foundation::{
    ERROR_INVALID_PARAMETER, GetLastError, INVALID_HANDLE_VALUE, WAIT_OBJECT_0,
};
use windows_sys::Win32::System::Diagnostics::Debug::{
    CONTEXT, CONTEXT_FULL_AMD64, CONTEXT_XSTATE_AMD64, GetEnabledXStateFeatures, GetThreadContext,
    GetXStateFeaturesMask, InitializeContext, LocateXStateFeature, SetXStateFeaturesMask,
};
use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, TH32CS_SNAPTHREAD, THREADENTRY32, Thread32First, Thread32Next,
};
use windows_sys::Win32::System::Memory::{GetProcessHeap, HeapLock, HeapUnlock};
use windows_sys::Win32::System::Threading::{
    OpenThread, ResumeThread, SuspendThread, THREAD_GET_CONTEXT, THREAD_SUSPEND_RESUME,
    THREAD_SYNCHRONIZE, WaitForSingleObject,
};

use crate::base::{List, OutOfMemory};
use crate::inspect::view::{KnownStacks, STOP_TIMEOUT, ThreadView};
use crate::sys::windows::unwind;
use crate::sys::{self, Context, Error, Reader, ThreadId, thread_id};

/// Resumes its thread when it is dropped.
struct Suspension(OwnedHandle);

impl Drop for Suspension {
    fn drop(&mut self) {
        // SAFETY: the handle is open.
        unsafe { ResumeThread(self.0.as_raw_handle()) };
    }
}

/// Listing threads and free blocks needs the heap's lock, so no thread may be stopped holding it.
pub struct HeldHeap(());

impl Default for HeldHeap {
    fn default() -> Self {
        // SAFETY: the lock is re-entrant, and released on drop.
        unsafe { HeapLock(GetProcessHeap()) };
        Self(())
    }
}

impl Drop for HeldHeap {
    fn drop(&mut self) {
        // SAFETY: this thread holds it.
        unsafe { HeapUnlock(GetProcessHeap()) };
    }
}

struct Stopped {
    _suspension: Suspension,
    context: Context,
    vectors: List<usize>,
}

pub struct World<'a> {
    /// `None` for a thread that has ended.
    threads: List<(ThreadId, Option<Stopped>)>,
    borrows: PhantomData<&'a ()>,
}

impl World<'_> {
    /// Stops every other thread, and runs `work`. The table must be locked, which holds the heap
    /// too.
    pub fn with(
        _: &Reader,
        _: bool,
        _: &dyn Fn(ThreadId) -> KnownStacks,
        work: &mut dyn FnMut(&mut World<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut world = World { threads: List::new(), borrows: PhantomData };
        // It goes on until no new thread has appeared.
        loop {
            let known = world.threads.len();
            for &id in thread_ids()?.iter().filter(|&&id| id != thread_id()) {
                if world.threads.iter().all(|thread| thread.0 != id) {
                    world.threads.push((id, suspend(id)?))?;
                }
            }
            if world.threads.len() == known {
                return work(&mut world);
            }
        }
    }

    pub fn threads(&self) -> impl Iterator<Item = (ThreadId, ThreadView<'_>)> {
        self.threads.iter().filter_map(|(id, stopped)| {
            let Stopped { context, vectors, .. } = stopped.as_ref()?;
            Some((*id, ThreadView::Stopped { context, vectors }))
        })
    }

    /// Windows has none.
    pub fn add_dead_signal_stacks(
        &self,
        _: bool,
        _: &mut List<Range<usize>>,
    ) -> Result<(), OutOfMemory> {
        Ok(())
    }

    pub fn is_final(&mut self) -> Result<bool, Error> {
        Ok(true)
    }
}

fn thread_ids() -> Result<List<ThreadId>, Error> {
    let mut ids = List::new();
    let mut entry =
        THREADENTRY32 { dwSize: size_of::<THREADENTRY32>() as u32, ..Default::default() };
    // SAFETY: the snapshot's handle has no other owner, and the entry has its size set.
    unsafe {
        let snapshot = Some(CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0))
            .filter(|&handle| handle != INVALID_HANDLE_VALUE);
        let snapshot = OwnedHandle::from_raw_handle(snapshot.ok_or(Error::NoProcessInfo)?);
        let mut found = Thread32First(snapshot.as_raw_handle(), &raw mut entry);
        while found != 0 {
            // A snapshot has the threads of every process.
            if entry.th32OwnerProcessID == std::process::id() {
                ids.push(entry.th32ThreadID)?;
            }
            found = Thread32Next(snapshot.as_raw_handle(), &raw mut entry);
        }
    }
    Ok(ids)
}

fn suspend(id: ThreadId) -> Result<Option<Stopped>, Error> {
    // SAFETY: the new handle has no other owner.
    unsafe {
        let raw =
            OpenThread(THREAD_SUSPEND_RESUME | THREAD_GET_CONTEXT | THREAD_SYNCHRONIZE, 0, id);
        if raw.is_null() {
            return if GetLastError() == ERROR_INVALID_PARAMETER {
                Ok(None)
            } else {
                Err(Error::ThreadWouldNotStop)
            };
        }
        let handle = OwnedHandle::from_raw_handle(raw);
        // A thread that is ending can be neither suspended nor read.
        let has_ended = || match WaitForSingleObject(raw, STOP_TIMEOUT.as_millis() as u32) {
            WAIT_OBJECT_0 => Ok(None),
            _ => Err(Error::ThreadWouldNotStop),
        };
        if SuspendThread(raw) == u32::MAX {
            return has_ended();
        }
        let suspension = Suspension(handle);
        match read_registers(&suspension)? {
            Some((context, vectors)) => {
                Ok(Some(Stopped { _suspension: suspension, context, vectors }))
            }
            None => has_ended(),
        }
    }
}

/// Suspension is only requested, and this waits for it. `None` if the thread cannot be read.
fn read_registers(thread: &Suspension) -> Result<Option<(Context, List<usize>)>, Error> {
    /// The upper halves of YMM, the upper halves of ZMM, ZMM 16 to 31, and APX's general registers.
    const FEATURES: [u32; 4] = [2, 6, 7, 19];
    let wanted = FEATURES.iter().map(|feature| 1 << feature).sum::<u64>();
    let (mut registers, mut length, mut valid) = (std::ptr::null_mut(), 0, 0);
    // SAFETY: the first call gives the length of the buffer, in which the second lays out a
    // context. Windows says where in it each feature is, and how long.
    unsafe {
        let features = GetEnabledXStateFeatures() & wanted;
        let flags = CONTEXT_FULL_AMD64 | if features == 0 { 0 } else { CONTEXT_XSTATE_AMD64 };
        InitializeContext(std::ptr::null_mut(), flags, &raw mut registers, &raw mut length);
        let mut buffer = List::<u8>::filled(0, length as usize)?;
        if InitializeContext(buffer.as_mut_ptr().cast(), flags, &raw mut registers, &raw mut length)
            == 0
            || (features != 0 && SetXStateFeaturesMask(registers, features) == 0)
        {
            return Err(Error::ThreadWouldNotStop);
        } else if GetThreadContext(thread.0.as_raw_handle(), registers) == 0 {
            return Ok(None);
        }
        let mut vectors = List::new();
        unwind::vectors(&*registers, 0).try_for_each(|word| vectors.push(word as usize))?;
        // A feature that is not valid holds only zeros.
        GetXStateFeaturesMask(registers, &raw mut valid);
        for feature in FEATURES.into_iter().filter(|feature| (valid & features) >> feature & 1 != 0)
        {
            let start =
                LocateXStateFeature(registers, feature, &raw mut length).expose_provenance();
            let mut words = (start..start + length as usize).step_by(8).filter(|_| start != 0);
            words.try_for_each(|address| vectors.push(sys::load_word(address)))?;
        }
        let CONTEXT { Rax, Rcx, Rdx, R8, R9, R10, R11, .. } = *registers;
        Ok(Some((unwind::context(&*registers, [Rax, Rcx, Rdx, R8, R9, R10, R11]), vectors)))
    }
}
