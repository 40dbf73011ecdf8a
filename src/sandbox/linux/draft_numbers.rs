//! A draft gets a descriptor number from a reserved range, in which the filter traps `close`. So the file has its
//! name by the time that the program looks for it.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::OFlags;

use super::caller::{Reply, hand_over};
use super::request::Request;
use super::sys::{self, Trace};
use super::tracee::release_after;
use crate::os::FileId;

/// Eight numbers, the first a multiple of eight.
pub const NUMBERS: std::ops::Range<u32> = 1016..1024;

fn file_at(request: &Request, fd: u32) -> Option<FileId> {
    let found = request.task.file_at(fd.cast_signed());
    found.ok().as_ref().map(FileId::of_stat)
}

pub fn give(request: &Request, file: OwnedFd, flags: OFlags) -> Reply {
    let is_free = |fd: &u32| file_at(request, *fd).is_none();
    // A program that has closed a standard stream expects that number. One with nearly as many files open
    // as the range begins at could be about to get a number in it.
    let may_choose = !(0..3).any(|fd| is_free(&fd)) && is_free(&(NUMBERS.start - 16));
    let choose = || NUMBERS.filter(|_| may_choose).find(is_free);
    let close_on_exec = flags.contains(OFlags::CLOEXEC);
    if let Some(fd) = request.inject_at_free_number(file.as_fd(), close_on_exec, choose) {
        return Reply::Value(fd.into());
    }
    hand_over(file, flags)
}

/// `close` of a reserved number. The target is stopped on its way back from the call, when the kernel no
/// longer counts it as a writer.
pub fn close(request: &Request, fd: u32) -> Reply {
    let drafts = &request.gate.guarded.drafts;
    let is_draft = |id| drafts.all().iter().any(|draft| draft.id == id);
    let tid = request.task.tid;
    // Under a debugger, the draft waits for the target's next trapped call.
    if drafts.is_empty()
        || !file_at(request, fd).is_some_and(is_draft)
        || sys::trace(tid, Trace::Seize).is_err()
    {
        return Reply::Continue;
    }
    let _ = sys::trace(tid, Trace::Interrupt);
    Reply::send(Ok(Reply::Continue), &request.listener, request.id);
    if let Ok((pid, status)) = sys::wait_for_tracee()
        && libc::WIFSTOPPED(status)
    {
        let task = &request.task;
        request
            .gate
            .guarded
            .catch_up(task.process, &|| task.is_patient());
        release_after(pid, status);
    }
    Reply::Sent
}
