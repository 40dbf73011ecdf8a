//! The answer to each FUSE request.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{
    CreateIn, FsOptions, OpenOptions, SetattrValid, WRITE_CACHE, stat64, statvfs64,
};
use fuse_backend_rs::api::filesystem::{
    Context, DirEntry, Entry, FileSystem, GetxattrReply, ListxattrReply, ZeroCopyReader,
    ZeroCopyWriter,
};
use rustix::fs::{FallocateFlags, OFlags, RawDir, XattrFlags};
use rustix::io::{Errno, ReadWriteFlags, Result};

use crate::os::{self, link_to};
use crate::sandbox::linux::metadata::Change;
use crate::sandbox::linux::object::{HANDLE, Object};
use crate::sandbox::linux::vm::host::attributes::{self, changes_of};
use crate::sandbox::linux::vm::host::caller::{GuestCaller, entry_in};
use crate::sandbox::linux::vm::host::nodes::ROOT;
use crate::sandbox::linux::vm::host::streams::{self, is_stream};
use crate::sandbox::linux::vm::wire::STREAMS_FOLDER;
use crate::sandbox::linux::{drafts, entries, git_pointers, open, rename};
use crate::sync::lock;

use super::{SYSTEM_TIME, Share, at, entry_of, itself};

const MAX_TRANSFER_BYTES: u32 = 1 << 20;
const MAX_ATTRIBUTE_BYTES: u32 = 64 << 10;
const OPEN_FLAGS: OFlags = OFlags::ACCMODE
    .union(OFlags::TRUNC)
    .union(OFlags::SYNC)
    .union(OFlags::DIRECTORY);

/// Any other would mean something else on the host.
fn users_attribute(name: &CStr) -> Option<Vec<u8>> {
    Some(name.to_bytes())
        .filter(|name| name.starts_with(b"user."))
        .map(Into::into)
}

impl Share {
    /// Runs `read` on a buffer of that size, or with a size of 0 learns how long it would have to be.
    fn read_attributes(
        &self,
        node: u64,
        size: u32,
        read: impl Fn(&str, &mut [u8]) -> Result<usize>,
    ) -> Result<(Vec<u8>, usize)> {
        let object = self.object(node)?;
        if object.kind().is_symlink() {
            return Err(Errno::NODATA);
        }
        let mut bytes = vec![0; size.min(MAX_ATTRIBUTE_BYTES) as usize];
        let length = read(&link_to(&object.handle), &mut bytes)?;
        bytes.truncate(length);
        Ok((bytes, length))
    }
}

impl FileSystem for Share {
    type Inode = u64;
    type Handle = u64;

    fn init(&self, offered: FsOptions) -> io::Result<FsOptions> {
        let wanted = FsOptions::ASYNC_READ
            | FsOptions::ATOMIC_O_TRUNC
            | FsOptions::AUTO_INVAL_DATA
            | FsOptions::BIG_WRITES
            | FsOptions::HANDLE_KILLPRIV_V2
            | FsOptions::MAX_PAGES
            | FsOptions::PARALLEL_DIROPS;
        Ok(offered & wanted)
    }

    fn lookup(&self, context: &Context, folder: u64, name: &CStr) -> io::Result<Entry> {
        if folder == ROOT && name.to_bytes() == &STREAMS_FOLDER.as_bytes()[1..] {
            return Ok(entry_of(
                streams::FOLDER,
                attributes::of_stream(streams::FOLDER),
                Duration::from_secs(u32::MAX.into()),
            ));
        }
        if folder == streams::FOLDER {
            return Err(Errno::NOENT.into());
        }
        let entry = entry_in(&*self.handle(folder)?, name.to_bytes())?;
        match Object::at(&entry) {
            Err(Errno::NOENT) if self.is_systems(&entry.path()?) => {
                Ok(entry_of(0, attributes::blank(), SYSTEM_TIME))
            }
            found => Ok(self.remember(context, found?)?),
        }
    }

    fn forget(&self, _: &Context, node: u64, lookups: u64) {
        lock(&self.nodes).forget(node, lookups);
    }

    fn getattr(
        &self,
        context: &Context,
        node: u64,
        _: Option<u64>,
    ) -> io::Result<(stat64, Duration)> {
        if node >= streams::FOLDER {
            return Ok((
                attributes::of_stream(node),
                Duration::from_secs(u32::MAX.into()),
            ));
        }
        Ok(self.attributes(context, &self.object(node)?))
    }

    fn setattr(
        &self,
        context: &Context,
        node: u64,
        new: stat64,
        open: Option<u64>,
        which: SetattrValid,
    ) -> io::Result<(stat64, Duration)> {
        let open = open
            .and_then(|number| self.open_file(number).ok())
            .filter(|open| open.is_writable);
        for change in changes_of(&new, which) {
            match (change, &open) {
                (Change::Length(length), Some(open)) => {
                    open.file.set_len(length.cast_unsigned())?;
                }
                (Change::Times(times), Some(open)) => rustix::fs::futimens(&open.file, &times)?,
                (change, _) => self.change(context, node, change)?,
            }
        }
        self.getattr(context, node, None)
    }

    fn readlink(&self, _: &Context, node: u64) -> io::Result<Vec<u8>> {
        Ok(os::read_link(&*self.handle(node)?)?)
    }

    fn symlink(
        &self,
        context: &Context,
        target: &CStr,
        folder: u64,
        name: &CStr,
    ) -> io::Result<Entry> {
        self.make(context, folder, name, |caller, at| {
            entries::make_symlink(caller, target.to_bytes(), at)
        })
    }

    fn mknod(
        &self,
        context: &Context,
        folder: u64,
        name: &CStr,
        mode: u32,
        _: u32,
        _: u32,
    ) -> io::Result<Entry> {
        self.make(context, folder, name, |caller, at| {
            entries::make_node(caller, at, mode)
        })
    }

    fn mkdir(
        &self,
        context: &Context,
        folder: u64,
        name: &CStr,
        mode: u32,
        _: u32,
    ) -> io::Result<Entry> {
        self.make(context, folder, name, |caller, at| {
            entries::make_folder(caller, at, mode)
        })
    }

    fn unlink(&self, context: &Context, folder: u64, name: &CStr) -> io::Result<()> {
        Ok(self
            .perform(context, &[folder], |caller| {
                entries::remove(caller, &at(0, name), 0)
            })
            .map(drop)?)
    }

    fn rmdir(&self, context: &Context, folder: u64, name: &CStr) -> io::Result<()> {
        Ok(self
            .perform(context, &[folder], |caller| {
                entries::remove(caller, &at(0, name), libc::AT_REMOVEDIR)
            })
            .map(drop)?)
    }

    fn rename(
        &self,
        context: &Context,
        from: u64,
        old: &CStr,
        to: u64,
        new: &CStr,
        flags: u32,
    ) -> io::Result<()> {
        Ok(self
            .perform(context, &[from, to], |caller| {
                rename::rename(caller, at(0, old), at(1, new), flags)
            })
            .map(drop)?)
    }

    fn link(&self, context: &Context, node: u64, folder: u64, name: &CStr) -> io::Result<Entry> {
        self.perform(context, &[node, folder], |caller| {
            entries::link(caller, itself(), at(1, name), 0)
        })?;
        self.made(context, folder, name)
    }

    fn open(
        &self,
        context: &Context,
        node: u64,
        flags: u32,
        _: u32,
    ) -> io::Result<(Option<u64>, OpenOptions, Option<u32>)> {
        let (number, caching) =
            self.open_node(context, node, OFlags::from_bits_retain(flags) & OPEN_FLAGS)?;
        Ok((Some(number), caching, None))
    }

    fn create(
        &self,
        context: &Context,
        folder: u64,
        name: &CStr,
        how: CreateIn,
    ) -> io::Result<(Entry, Option<u64>, OpenOptions, Option<u32>)> {
        if folder == streams::FOLDER {
            return self.open_stream();
        }
        let flags =
            OFlags::from_bits_retain(how.flags) & (OPEN_FLAGS | OFlags::EXCL) | OFlags::CREATE;
        let (number, _) = self.perform(context, &[folder], |caller| {
            let opened = open::open(caller, at(0, name), flags.bits().cast_signed(), how.mode)?;
            self.keep_open(caller, opened, flags)
        })?;
        // By its descriptor, as a draft has no name yet.
        let object = Object::new(os::reopen(&self.open_file(number)?.file, HANDLE)?);
        let entry = object.and_then(|object| self.remember(context, object));
        Ok((
            entry.inspect_err(|_| self.close_file(number))?,
            Some(number),
            OpenOptions::empty(),
            None,
        ))
    }

    fn read(
        &self,
        _: &Context,
        node: u64,
        number: u64,
        to: &mut dyn ZeroCopyWriter,
        size: u32,
        offset: u64,
        _: Option<u64>,
        _: u32,
    ) -> io::Result<usize> {
        let mut bytes = vec![0; size.min(MAX_TRANSFER_BYTES) as usize];
        let length = if is_stream(node) {
            let stream = lock(&self.streams).get(number)?;
            (&*stream).read(&mut bytes)?
        } else {
            self.open_file(number)?.file.read_at(&mut bytes, offset)?
        };
        to.write_all(&bytes[..length]).map(|()| length)
    }

    fn write(
        &self,
        _: &Context,
        node: u64,
        number: u64,
        from: &mut dyn ZeroCopyReader,
        size: u32,
        offset: u64,
        _: Option<u64>,
        _: bool,
        flags: u32,
        fuse_flags: u32,
    ) -> io::Result<usize> {
        let mut bytes = vec![0; size.min(MAX_TRANSFER_BYTES) as usize];
        from.read_exact(&mut bytes)?;
        if is_stream(node) {
            let stream = lock(&self.streams).get(number)?;
            return (&*stream).write_all(&bytes).map(|()| bytes.len());
        }
        // The user may have added to the file since the guest learnt its size. A mapped page has its own place.
        let appends = OFlags::from_bits_retain(flags).contains(OFlags::APPEND)
            && fuse_flags & WRITE_CACHE == 0;
        let how = if appends {
            ReadWriteFlags::APPEND
        } else {
            ReadWriteFlags::empty()
        };
        Ok(rustix::io::pwritev2(
            &self.open_file(number)?.file,
            &[io::IoSlice::new(&bytes)],
            offset,
            how,
        )?)
    }

    /// On a stream, `fdatasync` ends the helper's writing, and `fsync` its reading too.
    fn fsync(&self, _: &Context, node: u64, is_for_data: bool, number: u64) -> io::Result<()> {
        if is_stream(node) {
            let stream = lock(&self.streams).get(number)?;
            return stream.shutdown(if is_for_data {
                Shutdown::Write
            } else {
                Shutdown::Both
            });
        }
        let file: &File = &self.open_file(number)?.file;
        if is_for_data {
            file.sync_data()
        } else {
            file.sync_all()
        }
    }

    fn fallocate(
        &self,
        _: &Context,
        _: u64,
        number: u64,
        mode: u32,
        offset: u64,
        length: u64,
    ) -> io::Result<()> {
        Ok(rustix::fs::fallocate(
            &self.open_file(number)?.file,
            FallocateFlags::from_bits_retain(mode),
            offset,
            length,
        )?)
    }

    /// The guest's `close` waits for this, so a draft has its name by the time that the program goes on.
    fn release(
        &self,
        _: &Context,
        node: u64,
        _: u32,
        number: u64,
        _: bool,
        _: bool,
        _: Option<u64>,
    ) -> io::Result<()> {
        if is_stream(node) {
            lock(&self.streams).close(number);
            return Ok(());
        }
        let (opener, is_writable) = self
            .open_file(number)
            .map(|open| (open.opener, open.is_writable))?;
        self.close_file(number);
        if is_writable {
            let caller = GuestCaller {
                session: &self.session,
                process: opener,
                thread: None,
                handles: &[],
            };
            git_pointers::install_pointer(&caller)?;
            drafts::catch_up(&caller);
        }
        Ok(())
    }

    fn statfs(&self, _: &Context, node: u64) -> io::Result<statvfs64> {
        Ok(attributes::of_disk(&rustix::fs::fstatvfs(
            &*self.handle(node)?,
        )?))
    }

    fn setxattr(
        &self,
        context: &Context,
        node: u64,
        name: &CStr,
        value: &[u8],
        flags: u32,
    ) -> io::Result<()> {
        let name = users_attribute(name).ok_or(Errno::OPNOTSUPP)?;
        Ok(self.change(
            context,
            node,
            Change::Attribute {
                name,
                value: Some((value.into(), XattrFlags::from_bits_retain(flags))),
            },
        )?)
    }

    fn removexattr(&self, context: &Context, node: u64, name: &CStr) -> io::Result<()> {
        let name = users_attribute(name).ok_or(Errno::NODATA)?;
        Ok(self.change(context, node, Change::Attribute { name, value: None })?)
    }

    fn getxattr(
        &self,
        _: &Context,
        node: u64,
        name: &CStr,
        size: u32,
    ) -> io::Result<GetxattrReply> {
        let name = users_attribute(name).ok_or(Errno::NODATA)?;
        let (value, length) = self.read_attributes(node, size, |file, bytes| {
            rustix::fs::getxattr(file, &name[..], bytes)
        })?;
        Ok(if size == 0 {
            GetxattrReply::Count(length as u32)
        } else {
            GetxattrReply::Value(value)
        })
    }

    fn listxattr(&self, _: &Context, node: u64, size: u32) -> io::Result<ListxattrReply> {
        let all = self
            .read_attributes(node, MAX_ATTRIBUTE_BYTES, |file, bytes| {
                rustix::fs::listxattr(file, bytes)
            })
            .unwrap_or_default()
            .0;
        let names = all
            .split_inclusive(|byte| *byte == 0)
            .filter(|name| name.starts_with(b"user."));
        match names.collect::<Vec<_>>().concat() {
            names if size == 0 => Ok(ListxattrReply::Count(names.len() as u32)),
            names if names.len() > size as usize => Err(Errno::RANGE.into()),
            names => Ok(ListxattrReply::Names(names)),
        }
    }

    fn opendir(
        &self,
        context: &Context,
        node: u64,
        _: u32,
    ) -> io::Result<(Option<u64>, OpenOptions)> {
        let (number, caching) = self.open_node(context, node, OFlags::DIRECTORY)?;
        Ok((Some(number), caching))
    }

    fn readdir(
        &self,
        _: &Context,
        _: u64,
        number: u64,
        _: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry) -> io::Result<usize>,
    ) -> io::Result<()> {
        let open = self.open_file(number)?;
        let _position = lock(&open.position);
        let device = rustix::fs::fstat(&open.file)?.st_dev;
        (&open.file).seek(SeekFrom::Start(offset))?;
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut listing = RawDir::new(&open.file, &mut buffer);
        while let Some(found) = listing.next().transpose()? {
            let entry = DirEntry {
                ino: attributes::inode_number(device, found.ino()),
                offset: found.next_entry_cookie(),
                type_: found.file_type().as_raw_mode() >> 12,
                name: found.file_name().to_bytes(),
            };
            if add(entry)? == 0 {
                break;
            }
        }
        Ok(())
    }

    fn fsyncdir(
        &self,
        context: &Context,
        node: u64,
        is_for_data: bool,
        number: u64,
    ) -> io::Result<()> {
        self.fsync(context, node, is_for_data, number)
    }

    fn releasedir(&self, _: &Context, _: u64, _: u32, number: u64) -> io::Result<()> {
        self.close_file(number);
        Ok(())
    }
}
