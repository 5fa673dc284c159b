//! Several ranks as threads. tests/frameworks has them as processes, on two hosts.

mod state;
mod steps;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::VarMap;

const CPU: &Device = &Device::Cpu;

/// Variables of these names and lengths, filled with `value`.
fn model(lengths: &[(&str, usize)], value: f32) -> VarMap {
    let map = VarMap::new();
    for &(name, length) in lengths {
        map.get(length, name, candle_nn::Init::Const(value.into()), DType::F32, CPU).unwrap();
    }
    map
}

fn variable(map: &VarMap, name: &str) -> Var {
    map.data().lock().unwrap()[name].clone()
}

fn values(map: &VarMap, name: &str) -> Vec<f32> {
    variable(map, name).flatten_all().unwrap().to_dtype(DType::F32).unwrap().to_vec1().unwrap()
}

/// What a backward pass gives for a loss in which each of these variables has the given slope.
fn gradients(map: &VarMap, slopes: &[(&str, f64)]) -> GradStore {
    let term = |&(name, slope): &(&str, f64)| {
        (variable(map, name).to_dtype(DType::F64).unwrap().sum_all().unwrap() * slope).unwrap()
    };
    let loss = slopes.iter().map(term).reduce(|sum: Tensor, term| (sum + term).unwrap());
    loss.map(|loss| loss.backward().unwrap()).unwrap_or_default()
}

#[track_caller]
fn assert_says(error: impl ToString, expected: &str) {
    assert!(error.to_string().contains(expected), "{expected:?} is not in {:?}", error.to_string());
}
