//! Shared pieces of this crate's tests.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(3415), failure_persistence: None, ..ProptestConfig::default() }
}

/// Small JSON values, drawn from so few keys and leaves that they often coincide.
pub fn json_value() -> impl Strategy<Value = Value> {
    let leaf =
        proptest::sample::select(vec![json!(null), json!(true), json!(1), json!(2.5), json!("x"), json!("é\"\n")]);
    leaf.prop_recursive(3, 16, 3, |inner| {
        prop_oneof![
            proptest::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            proptest::collection::btree_map("[ab]", inner, 0..3).prop_map(|map| json!(map)),
        ]
    })
}

pub fn event_type(definition: Value) -> std::sync::Arc<crate::model::catalog::EventType> {
    crate::model::catalog::EventType::new(serde_json::from_value(definition).unwrap()).unwrap().into()
}
