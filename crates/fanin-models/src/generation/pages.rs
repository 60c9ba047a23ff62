//! Which pages of the cache are in use, and what the others still hold.
//!
//! A full page is listed by its tokens and the page before it, so a sequence finds a prefix page by page. It stays listed
//! after its last user has gone, until its memory is needed.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::decoder::{PAGE_TOKENS, PageId};

/// Who may share pages. How long a prompt takes would otherwise tell one tenant what another has asked.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Owner {
    Tenant(Option<Arc<str>>),
    /// One sequence that works for several tenants.
    Sequence(u64),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Content {
    before: Before,
    tokens: [u32; PAGE_TOKENS],
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Before {
    Nothing(Owner),
    /// By the time at which that was listed, since its id may be used again.
    Page(u64),
}

#[derive(Default)]
struct Page {
    users: usize,
    content: Option<Content>,
    listed_at: u64,
    idle_since: u64,
}

pub(super) struct Pages {
    capacity: usize,
    /// Those that have ever been used.
    all: Vec<Page>,
    /// Without users or content.
    empty: Vec<PageId>,
    /// Without users, but listed. The one that has been so for longest comes first.
    idle: BTreeMap<u64, PageId>,
    listed: HashMap<Content, PageId>,
    clock: u64,
}

impl Pages {
    pub(super) fn new(capacity: usize) -> Self {
        let (all, empty, idle, listed) = Default::default();
        Self { capacity, all, empty, idle, listed, clock: 0 }
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(super) fn in_use(&self) -> usize {
        self.all.len() - self.empty.len() - self.idle.len()
    }

    /// How many are kept only for their content.
    pub(super) fn idle(&self) -> usize {
        self.idle.len()
    }

    pub(super) fn available(&self) -> usize {
        self.capacity - self.in_use()
    }

    /// A page to write to. One must be [available](Self::available).
    pub(super) fn take(&mut self) -> PageId {
        let id = self.empty.pop().unwrap_or_else(|| {
            if self.all.len() < self.capacity {
                self.all.push(Page::default());
                return self.all.len() - 1;
            }
            self.idle.pop_first().expect("a page is available").1
        });
        if let Some(content) = self.all[id].content.take() {
            self.listed.remove(&content);
        }
        self.all[id].users = 1;
        id
    }

    /// What the page after `earlier` holds in a sequence of `tokens`, if they fill it. Those pages must be listed.
    pub(super) fn content(
        &self,
        owner: &Owner,
        earlier: &[PageId],
        tokens: &[u32],
    ) -> Option<Content> {
        let before = match earlier.last() {
            Some(&id) => Before::Page(self.all[id].listed_at),
            None => Before::Nothing(owner.clone()),
        };
        Some(Content { before, tokens: *tokens.as_chunks().0.get(earlier.len())? })
    }

    /// Becomes one more user of the page with this content, if there is one.
    pub(super) fn share(&mut self, content: &Content) -> Option<PageId> {
        let id = *self.listed.get(content)?;
        let page = &mut self.all[id];
        if page.users == 0 {
            self.idle.remove(&page.idle_since);
        }
        page.users += 1;
        Some(id)
    }

    /// Says that the page `id` is full. Returns the page to use from now on, which is another if that has the same.
    pub(super) fn list(&mut self, id: PageId, content: Content) -> PageId {
        if let Some(same) = self.share(&content) {
            self.release([id]);
            return same;
        }
        self.clock += 1;
        (self.all[id].content, self.all[id].listed_at) = (Some(content.clone()), self.clock);
        self.listed.insert(content, id);
        id
    }

    /// A sequence's last pages are forgotten first, as they are of no use without those before them.
    pub(super) fn release(
        &mut self,
        ids: impl IntoIterator<Item = PageId, IntoIter: DoubleEndedIterator>,
    ) {
        for id in ids.into_iter().rev() {
            let page = &mut self.all[id];
            page.users -= 1;
            if page.users == 0 && page.content.is_some() {
                self.clock += 1;
                page.idle_since = self.clock;
                self.idle.insert(self.clock, id);
            } else if page.users == 0 {
                self.empty.push(id);
            }
        }
    }
}
