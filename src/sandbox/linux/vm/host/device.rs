//! The virtio-fs device, over vhost-user. Each request gets a worker, so one that waits for an ask holds up no other.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use fuse_backend_rs::api::server::Server;
use fuse_backend_rs::transport::{Reader, VirtioFsWriter};
use vhost::vhost_user::Listener;
use vhost::vhost_user::message::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackend, VhostUserDaemon, VringRwLock, VringT};
use virtio_queue::{DescriptorChain, QueueT};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;

use super::share::Share;
use crate::sync::lock;

const QUEUE_SIZE: usize = 1024;
/// An honest guest has no more requests open than its two queues hold. Any more are dropped.
const MAX_OPEN_REQUESTS: usize = 2 * QUEUE_SIZE;
const VIRTIO_RING_F_INDIRECT_DESC: u64 = 1 << 28;
const VIRTIO_F_VERSION_1: u64 = 1 << 32;

type Memory = GuestMemoryAtomic<GuestMemoryMmap>;

struct Request {
    chain: DescriptorChain<Arc<GuestMemoryMmap>>,
    queue: VringRwLock,
}

struct Workers {
    server: Server<Arc<Share>>,
    waiting: Mutex<Receiver<Request>>,
    open_requests: AtomicUsize,
}

struct Device {
    memory: Memory,
    workers: Arc<Workers>,
    worker_count: AtomicUsize,
    requests: Sender<Request>,
}

pub fn serve(mut listener: Listener, share: Arc<Share>) -> io::Result<()> {
    let memory = Memory::new(GuestMemoryMmap::new());
    let (requests, waiting) = channel();
    let workers = Workers {
        server: Server::new(share),
        waiting: waiting.into(),
        open_requests: 0.into(),
    };
    let device = Device {
        memory: memory.clone(),
        workers: workers.into(),
        worker_count: 0.into(),
        requests,
    };
    let mut daemon = VhostUserDaemon::new("virtio-fs".into(), Arc::new(device), memory)
        .map_err(|error| io::Error::other(error.to_string()))?;
    std::thread::spawn(move || {
        if let Err(error) = daemon.start(&mut listener).and_then(|()| daemon.wait()) {
            log::debug!("the file server has ended: {error}");
        }
    });
    Ok(())
}

impl Workers {
    fn work(&self) {
        loop {
            let Ok(request) = lock(&self.waiting).recv() else {
                return;
            };
            let written = self.answer(&request.chain).unwrap_or_else(|error| {
                log::debug!("a request of the guest is malformed: {error}");
                0
            });
            // First, as the guest's next request may come before this thread runs again.
            self.open_requests.fetch_sub(1, SeqCst);
            if request
                .queue
                .add_used(request.chain.head_index(), written as u32)
                .is_ok()
            {
                let _ = request.queue.signal_used_queue();
            }
        }
    }

    fn answer(
        &self,
        chain: &DescriptorChain<Arc<GuestMemoryMmap>>,
    ) -> Result<usize, Box<dyn std::error::Error>> {
        let reader = Reader::from_descriptor_chain(chain.memory(), chain.clone())?;
        let writer = VirtioFsWriter::new(chain.memory(), chain.clone())?;
        Ok(self
            .server
            .handle_message(reader, writer.into(), None, None)?)
    }
}

impl VhostUserBackend for Device {
    type Bitmap = ();
    type Vring = VringRwLock;

    /// One is for requests that have no reply.
    fn num_queues(&self) -> usize {
        2
    }

    fn max_queue_size(&self) -> usize {
        QUEUE_SIZE
    }

    fn features(&self) -> u64 {
        VIRTIO_F_VERSION_1
            | VIRTIO_RING_F_INDIRECT_DESC
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::MQ | VhostUserProtocolFeatures::REPLY_ACK
    }

    fn set_event_idx(&self, _enabled: bool) {}

    /// The daemon replaces the regions in the `Memory` that it shares with this.
    fn update_memory(&self, _memory: Memory) -> io::Result<()> {
        Ok(())
    }

    fn handle_event(
        &self,
        queue: u16,
        _events: EventSet,
        queues: &[VringRwLock],
        _thread: usize,
    ) -> io::Result<()> {
        let Some(queue) = queues.get(usize::from(queue)) else {
            return Ok(());
        };
        let memory = self.memory.memory().into_inner();
        loop {
            let Some(chain) = queue
                .get_mut()
                .get_queue_mut()
                .pop_descriptor_chain(memory.clone())
            else {
                return Ok(());
            };
            if self.workers.open_requests.load(SeqCst) >= MAX_OPEN_REQUESTS {
                continue;
            }
            if self.workers.open_requests.fetch_add(1, SeqCst) >= self.worker_count.load(SeqCst) {
                let workers = self.workers.clone();
                if std::thread::Builder::new()
                    .spawn(move || workers.work())
                    .is_ok()
                {
                    self.worker_count.fetch_add(1, SeqCst);
                }
            }
            let _ = self.requests.send(Request {
                chain,
                queue: queue.clone(),
            });
        }
    }
}
