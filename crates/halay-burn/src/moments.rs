//! An optimizer's state, by path in the module.
//!
//! burn's record names each item `ID.ROLE`, after an id that means nothing in another process. Here
//! the record is taken apart, and put together again with the ids of the module at hand.

use std::collections::BTreeMap;
use std::fmt::Display;

use burn::optim::ModuleOptimizer;
use burn::tensor::{DType, TensorData};
use burn_pack::{Reader, Scalar, Writer};
use halay::checkpoint::Snapshot;
use halay::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::parameters::Parameters;

/// What the optimizer keeps for one parameter, by role.
#[derive(Default, Serialize, Deserialize)]
struct Kept {
    scalars: BTreeMap<String, Scalar>,
    tensors: BTreeMap<String, (DType, Vec<usize>)>,
}

pub(crate) fn save(
    optimizer: &ModuleOptimizer,
    parameters: &Parameters,
    prefix: &str,
    to: &mut Snapshot,
) -> Result<()> {
    let record = Reader::from_bytes(optimizer.into_bytes().map_err(unfit)?).map_err(unfit)?;
    let mut paths = record.metadata().clone();
    paths.retain(|id, path| parameters.get(path).is_some_and(|it| it.id.val().to_string() == *id));
    let place = |name: &str| {
        let (id, role) = name.split_once('.')?;
        Some((paths.get(id)?.clone(), role.to_owned()))
    };

    let mut index = BTreeMap::<String, Kept>::new();
    for (name, &scalar) in record.scalars() {
        let Some((path, role)) = place(name) else { continue };
        index.entry(path).or_default().scalars.insert(role, scalar);
    }
    for tensor in record.into_tensors().map_err(unfit)? {
        let (name, dtype, shape, _, bytes) = tensor.into_parts().map_err(unfit)?;
        let Some((path, role)) = place(&name) else { continue };
        to.put(&format!("{prefix}{path}:{role}"), &bytes[..])?;
        index.entry(path).or_default().tensors.insert(role, (dtype, shape.to_vec()));
    }
    to.put_value(&format!("{prefix}optimizer index"), &index)
}

/// An optimizer with the settings of `optimizer`, and the state that was saved.
pub(crate) fn restored(
    optimizer: &ModuleOptimizer,
    parameters: &Parameters,
    prefix: &str,
    from: &Snapshot,
) -> Result<ModuleOptimizer> {
    let index: BTreeMap<String, Kept> = from.value(&format!("{prefix}optimizer index"))?;
    let id_at = |path: &String| match parameters.get(path) {
        Some(parameter) => Ok(parameter.id.val()),
        None => Err(unfit(format!("the module has no {path:?}"))),
    };

    let mut tensors = Vec::new();
    for (path, kept) in &index {
        for (role, (dtype, shape)) in &kept.tensors {
            let data = read(from, &format!("{prefix}{path}:{role}"), *dtype, shape)?;
            let (id, (bytes, shape, dtype)) = (id_at(path)?, data.into_parts());
            tensors.push(burn_pack::Tensor::new(
                format!("{id}.{role}"),
                dtype,
                shape,
                Some(id),
                bytes,
            ));
        }
    }
    let (saved, mut record) = (tensors.len(), Writer::new(tensors));
    for (path, kept) in &index {
        let id = id_at(path)?;
        record = record.with_metadata(&id.to_string(), path);
        for (role, &scalar) in &kept.scalars {
            record = record.with_scalar(&format!("{id}.{role}"), scalar);
        }
    }

    let restored =
        optimizer.clone().from_bytes(record.into_bytes().map_err(unfit)?).map_err(unfit)?;
    // burn drops, without a word, what it does not understand.
    match restored.to_record().len() == saved {
        true => Ok(restored),
        false => Err(unfit("it is that of another kind of optimizer; use the one that saved it")),
    }
}

/// The tensor whose bytes were saved as `name`.
pub(crate) fn read(
    from: &Snapshot,
    name: &str,
    dtype: DType,
    shape: &[usize],
) -> Result<TensorData> {
    TensorData::try_from_bytes_vec(from.tensor(name)?.to_vec(), shape.to_vec(), dtype).map_err(
        |cause| Error::new(ErrorKind::Value, format!("{name:?} does not fit its shape: {cause}")),
    )
}

fn unfit(cause: impl Display) -> Error {
    Error::new(ErrorKind::Value, format!("cannot carry over the optimizer's state: {cause}"))
}
