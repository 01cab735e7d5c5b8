//! A JSON body as a tree that is opened only where it is read, and only once.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};

use rookery_actors::model::json;

/// The values of one body that may be opened. They take about 70 MB.
pub const VALUES: usize = 1_000_000;

pub struct Node<'a> {
    /// Its name in its object, or nothing.
    pub key: Cow<'a, str>,
    pub text: &'a str,
    /// An object's are sorted by key, so that many items can each look into a large one above them.
    children: OnceCell<Vec<Node<'a>>>,
}

pub struct Tree<'a> {
    pub root: Node<'a>,
    opened: Cell<usize>,
}

impl<'a> Node<'a> {
    fn new(key: Cow<'a, str>, text: &'a str) -> Self {
        Self { key, text, children: OnceCell::new() }
    }

    pub fn is_object(&self) -> bool {
        self.text.starts_with('{')
    }
}

impl<'a> Tree<'a> {
    /// `None` unless the text is a JSON object or array.
    pub fn new(text: &'a str) -> Option<Self> {
        let tree = Self { root: Node::new("".into(), text.trim()), opened: Cell::new(0) };
        tree.root.children.set(tree.open(&tree.root)?).ok()?;
        Some(tree)
    }

    /// If so, values have been left out, and nothing that was read can be relied on.
    pub fn is_too_large(&self) -> bool {
        self.opened.get() > VALUES
    }

    /// What stands above the items is read once for each of them, so every 100 bytes of it count as a value.
    pub fn may_read_again(&self, text: &str) -> bool {
        self.opened.set(self.opened.get() + text.len() / 100);
        !self.is_too_large()
    }

    fn open(&self, node: &Node<'a>) -> Option<Vec<Node<'a>>> {
        let mut children = Vec::new();
        let mut add = |key, text| {
            self.opened.set(self.opened.get() + 1);
            if !self.is_too_large() {
                children.push(Node::new(key, text));
            }
        };
        if node.is_object() {
            json::each_member(node.text, add)?;
            children.sort_by(|a, b| a.key.cmp(&b.key));
        } else {
            json::each_item(node.text, |text| add("".into(), text))?;
        }
        Some(children)
    }

    pub fn children<'t>(&self, node: &'t Node<'a>) -> &'t [Node<'a>] {
        node.children.get_or_init(|| self.open(node).unwrap_or_default())
    }

    /// Where a key repeats, the last one counts, as it does for parsers.
    pub fn child<'t>(&self, node: &'t Node<'a>, step: &str) -> Option<&'t Node<'a>> {
        let children = self.children(node);
        if node.is_object() {
            children[..children.partition_point(|child| *child.key <= *step)].last().filter(|child| child.key == step)
        } else {
            children.get(step.parse::<usize>().ok()?)
        }
    }

    /// Hands over the way to each object at `steps`, in which `*` is every item or member. `way` leads to where they begin.
    pub fn each<'t>(&'t self, way: &mut Vec<&'t Node<'a>>, steps: &[String], take: &mut impl FnMut(&[&'t Node<'a>])) {
        let node = way[way.len() - 1];
        let Some((step, rest)) = steps.split_first() else {
            return if node.is_object() {
                take(way)
            };
        };
        let next = match step.as_str() {
            "*" => self.children(node),
            step => self.child(node, step).map(std::slice::from_ref).unwrap_or_default(),
        };
        for child in next {
            way.push(child);
            self.each(way, rest, take);
            way.pop();
        }
    }
}
