//! The graphs that are timed.

/// Each node's parents, which precede it. The first node is the only source, the last the only sink.
pub struct Shape {
    pub name: String,
    pub parents: Vec<Vec<usize>>,
}

impl Shape {
    /// From 4 to 64 nodes, as people write them.
    pub fn small() -> [Self; 5] {
        [Self::chain(5), Self::chain(24), Self::diamond(), Self::fan(20), Self::wave(8)]
    }

    /// From 4 to 1,024 nodes, as schedulers are usually compared.
    pub fn large() -> [Self; 5] {
        [Self::chain(16), Self::chain(1000), Self::diamond(), Self::fan(64), Self::wave(32)]
    }

    fn diamond() -> Self {
        Self { name: "diamond-4".into(), ..Self::fan(2) }
    }

    pub fn chain(nodes: usize) -> Self {
        let parents = (0..nodes).map(|node| Vec::from_iter(node.checked_sub(1))).collect();
        Self { name: format!("chain-{nodes}"), parents }
    }

    /// A source, `width` nodes that read it, and a sink that reads them all.
    pub fn fan(width: usize) -> Self {
        let mut parents = vec![Vec::new()];
        parents.resize(width + 1, vec![0]);
        parents.push((1..=width).collect());
        Self { name: format!("fan-{width}"), parents }
    }

    /// A grid in which each cell reads its upper and left neighbours.
    pub fn wave(side: usize) -> Self {
        let neighbours = |cell: usize| {
            let left = (!cell.is_multiple_of(side)).then(|| cell - 1);
            cell.checked_sub(side).into_iter().chain(left).collect()
        };
        Self {
            name: format!("wave-{side}x{side}"),
            parents: (0..side * side).map(neighbours).collect(),
        }
    }

    pub fn len(&self) -> usize {
        self.parents.len()
    }
}
