//! Slow lanes: the events of a workspace that is costly to route wait here, so that those of others can pass them.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::model::cursor::Position;
use crate::model::event::Event;

/// Positions in all lanes together: 8 MB. Beyond them, routing waits for the lanes.
const WAITING: usize = 1_000_000;
/// Positions that one turn takes.
const TURN: usize = 64;

#[derive(Default)]
pub struct Lanes {
    by_workspace: FxHashMap<String, VecDeque<Position>>,
    /// The workspaces in the order of their turns.
    turns: VecDeque<String>,
    waiting: usize,
}

impl Lanes {
    /// The workspace's next events wait in a lane, until that is empty at its turn.
    pub fn open(&mut self, workspace: &str) {
        if !self.by_workspace.contains_key(workspace) {
            self.by_workspace.insert(workspace.into(), VecDeque::new());
            self.turns.push_back(workspace.into());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting == 0
    }

    /// Whether routing has to wait before this event. One whose workspace is unknown may not pass any other.
    pub fn block(&self, event: &Event) -> bool {
        self.waiting >= WAITING || (!self.is_empty() && event.workspace.is_empty())
    }

    /// Takes the event if its workspace has a lane.
    pub fn defer(&mut self, event: &Event) -> bool {
        let Some(lane) = self.by_workspace.get_mut(&event.workspace) else { return false };
        lane.push_back(event.position);
        self.waiting += 1;
        true
    }

    /// The first positions of the lane whose turn it is. They stay there until `finish_turn`.
    pub fn next_turn(&mut self) -> Vec<Position> {
        while let Some(workspace) = self.turns.front() {
            match &self.by_workspace[workspace] {
                lane if lane.is_empty() => self.by_workspace.remove(workspace),
                lane => return lane.iter().take(TURN).copied().collect(),
            };
            self.turns.pop_front();
        }
        Vec::new()
    }

    pub fn finish_turn(&mut self, through: Position) {
        let Some(lane) = self.turns.front().and_then(|workspace| self.by_workspace.get_mut(workspace)) else { return };
        self.waiting -= lane.drain(..lane.partition_point(|position| *position <= through)).len();
        self.turns.rotate_left(1);
    }

    /// How far a workspace is routed, if the others are routed up to `routed`.
    pub fn routed_in(&self, workspace: &str, routed: Position) -> Position {
        self.by_workspace.get(workspace).and_then(VecDeque::front).map_or(routed, |first| first - 1)
    }

    /// How far every workspace is routed.
    pub fn routed_everywhere(&self, routed: Position) -> Position {
        self.by_workspace.values().filter_map(VecDeque::front).min().map_or(routed, |first| first - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::time::Moment;

    #[test]
    fn a_lane_holds_back_its_own_workspace_and_the_checkpoint_and_lanes_take_turns() {
        let mut lanes = Lanes::default();
        ["a", "b"].into_iter().for_each(|workspace| lanes.open(workspace));
        let event = |position, workspace: &str| {
            let mut event = Event::unreadable(position, Moment(0));
            event.workspace = workspace.into();
            event
        };
        let deferred =
            [(5, "a"), (6, "c"), (7, "b"), (8, "a")].map(|(at, workspace)| lanes.defer(&event(at, workspace)));
        assert_eq!(deferred, [true, false, true, true]);
        assert_eq!(["a", "b", "c"].map(|workspace| lanes.routed_in(workspace, 8)), [4, 6, 8]);
        assert!(lanes.block(&event(9, "")) && !lanes.block(&event(9, "a")));

        for (turn, through, routed) in [(vec![5, 8], 5, 6), (vec![7], 7, 7), (vec![8], 8, 8)] {
            assert_eq!(lanes.next_turn(), turn);
            lanes.finish_turn(through);
            assert_eq!(lanes.routed_everywhere(8), routed);
        }
        assert!(lanes.next_turn().is_empty() && !lanes.defer(&event(9, "a")) && !lanes.block(&event(9, "")));
    }
}
