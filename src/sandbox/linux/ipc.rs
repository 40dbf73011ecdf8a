//! System V shared memory, semaphores and message queues.
//!
//! These are shared by number with the user's other programs, so the sandbox may use only those that it made.

use rustix::io::{Errno, Result};

use super::request::{Reply, Request};
use super::sys;
use crate::sync::lock;

/// Only by making an object itself does the session come to own one.
pub fn get_ipc_object(request: &Request, flags_index: usize) -> Result<Reply> {
    let args = [request.args[0], request.args[1], request.args[2]];
    let flags = args[flags_index] as i32;
    let with = |flags: i32| {
        let mut args = args;
        args[flags_index] = flags as u64;
        sys::get_ipc_object(request.call, args)
    };
    let mut owned = lock(&request.ipc_objects);
    if args[0] as i32 == libc::IPC_PRIVATE || flags & libc::IPC_CREAT != 0 {
        match with(flags | libc::IPC_EXCL) {
            Err(Errno::EXIST) if flags & libc::IPC_EXCL == 0 => {}
            made => {
                return made
                    .inspect(|id| _ = owned.insert((request.call, *id as i32)))
                    .map(Reply::Value);
            }
        }
    }
    let id = with(flags & !libc::IPC_CREAT)?;
    owned
        .contains(&(request.call, id as i32))
        .then_some(Reply::Value(id))
        .ok_or(Errno::ACCESS)
}

pub fn use_ipc_object(request: &Request, made_by: libc::c_long) -> Result<Reply> {
    lock(&request.ipc_objects)
        .contains(&(made_by, request.args[0] as i32))
        .then_some(Reply::Continue)
        .ok_or(Errno::ACCESS)
}
