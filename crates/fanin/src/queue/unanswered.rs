use std::fmt;
use std::time::Duration;

use super::Queue;
use crate::base::listing;

/// Who had not answered a close or a shutdown at its limit.
#[derive(Clone, Debug)]
pub struct Unanswered {
    limit: Duration,
    producers: Vec<(String, String)>,
    devices: Vec<String>,
}

impl Unanswered {
    pub(super) fn check<'a>(
        limit: Duration,
        queues: impl IntoIterator<Item = &'a Queue>,
        devices: Vec<String>,
    ) -> Result<(), Self> {
        let mut producers = Vec::new();
        for queue in queues {
            queue.channel().read(|state| {
                let names = state.producers.iter().map(|(_, name)| name.to_string());
                producers.extend(names.map(|name| (queue.name().to_owned(), name)));
            });
        }
        producers.sort();
        if producers.is_empty() && devices.is_empty() {
            return Ok(());
        }
        Err(Self { limit, producers, devices })
    }

    /// The queue's and the producer's name, for each producer that was still open.
    pub fn producers(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.producers.iter().map(|(queue, producer)| (&**queue, &**producer))
    }

    /// The devices whose factories had not finished uploading and shut down.
    pub fn devices(&self) -> impl ExactSizeIterator<Item = &str> {
        self.devices.iter().map(String::as_str)
    }
}

impl fmt::Display for Unanswered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let of_queue = |open: &[(String, String)]| {
            let names = listing(open.iter().map(|(_, producer)| &**producer));
            format!("{names} of queue {:?}", open[0].0)
        };
        let mut silent: Vec<_> = self.producers.chunk_by(|a, b| a.0 == b.0).map(of_queue).collect();
        silent.extend(self.devices().map(|device| format!("the factory of device {device:?}")));
        write!(f, "no answer within {:?} from {}", self.limit, silent.join("; "))
    }
}

impl std::error::Error for Unanswered {}
