//! oneTBB's flow graph; see `peers/onetbb.cpp`.

use super::Case;
use crate::measure::{Sampler, per_operation};
use crate::peer::{Language, Peer, PeerProgram};

/// Contenders and their node policies. A lightweight node runs inside its parent, even if it has
/// siblings, so it gives up their parallelism.
pub const POLICIES: [(&str, &str); 2] =
    [("onetbb", "default"), ("onetbb-lightweight", "lightweight")];

pub fn compile(extra_flags: &[&str]) -> anyhow::Result<PeerProgram> {
    PeerProgram::compile(
        Language::Cpp,
        include_str!("../../peers/onetbb.cpp"),
        &[&["-ltbb"], extra_flags].concat(),
    )
}

/// The peer checks dependency order before it answers.
fn start(program: &PeerProgram, policy: &str, threads: usize, case: &Case) -> anyhow::Result<Peer> {
    let mut peer = program.start(&[policy, &threads.to_string(), &case.callers.to_string()])?;
    peer.tell(case.shape.len())?;
    for parents in &case.shape.parents {
        peer.tell(parents.len())?;
        parents.iter().try_for_each(|parent| peer.tell(parent))?;
    }
    Ok(peer)
}

pub(super) fn sampler(
    program: &PeerProgram,
    policy: &str,
    threads: usize,
    case: &Case,
) -> anyhow::Result<Sampler<'static>> {
    let mut peer = start(program, policy, threads, case)?;
    per_operation(case.shape.len() * case.callers, move |runs| peer.time(runs))
}

#[test]
#[ignore = "needs a C++ compiler and oneTBB; see tests/interop/run"]
fn the_peer_compiles_cleanly_and_keeps_dependency_order() -> anyhow::Result<()> {
    let program = compile(&crate::peer::STRICT)?;
    for shape in super::Shape::large() {
        let case = Case { shape: shape.into(), callers: 2, limit: None };
        for (_, policy) in POLICIES {
            start(&program, policy, 2, &case)?.time(1)?;
        }
    }
    Ok(())
}
