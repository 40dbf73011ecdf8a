//! System V shared memory, semaphores and message queues.
//!
//! These are shared by number with the user's other programs, so the sandbox may use only those that it made.

use rustix::io::{Errno, Result};

use super::caller::Reply;
use super::request::Request;
use super::sys;
use crate::sync::lock;

/// `shmget`, `semget` and `msgget`. It tries IPC_EXCL first, to learn whether the object is new.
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
                let id = made?;
                owned.insert((request.call, id as i32));
                return Ok(Reply::Value(id));
            }
        }
    }
    let id = with(flags & !libc::IPC_CREAT)?;
    if owned.contains(&(request.call, id as i32)) {
        Ok(Reply::Value(id))
    } else {
        Err(Errno::ACCESS)
    }
}

/// Any call on an existing object. `made_by` is the call that makes objects of its kind.
pub fn use_ipc_object(request: &Request, made_by: libc::c_long) -> Result<Reply> {
    let id = request.args[0] as i32;
    if lock(&request.ipc_objects).contains(&(made_by, id)) {
        Ok(Reply::Continue)
    } else {
        Err(Errno::ACCESS)
    }
}
