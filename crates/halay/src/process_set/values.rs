//! Ordered calls on anything that serde can write, which travels as CBOR.

use halay_core::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Gathered, ProcessSet};

/// A rank that cannot write its value sends the reason in its place, so that nobody is left waiting.
const WRITTEN: u8 = 0;
const UNWRITABLE: u8 = 1;

impl ProcessSet {
    /// Replaces every rank's `value` with that of rank `root`. Values may nest 256 deep.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let mut resumed = (world.rank() == 0).then(|| ("epoch".to_owned(), 7));
    ///     world.broadcast_value(&mut resumed, 0).unwrap();
    ///     assert_eq!(resumed, Some(("epoch".to_owned(), 7)));
    /// });
    /// ```
    pub fn broadcast_value<T>(&self, value: &mut T, root: usize) -> Result<()>
    where
        T: Serialize + DeserializeOwned,
    {
        let _label = self.0.label_calls("broadcast_value");
        let mut bytes = if self.rank() == root { write(value) } else { Vec::new() };
        let mut length = bytes.len() as u64;
        self.broadcast(&mut length, root)?;
        if self.rank() != root {
            let refused = |()| self.context().spread(halay_runtime::call::out_of_memory(length));
            bytes = bytemuck::try_zeroed_vec(length as usize).map_err(refused)?;
        }
        self.broadcast(&mut bytes, root)?;
        if self.rank() != root || bytes[0] == UNWRITABLE {
            *value = self.read(&bytes, root)?;
        }
        Ok(())
    }

    /// Gives every rank the values of all, in rank order.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let names = world.allgather_values(&format!("worker {}", world.rank())).unwrap();
    ///     assert_eq!(names, ["worker 0", "worker 1"]);
    /// });
    /// ```
    pub fn allgather_values<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let _label = self.0.label_calls("allgather_values");
        self.read_all(self.allgather(&write(value))?)
    }

    /// Gives rank `root` the values of all, in rank order.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let reports = world.gather_values(&(world.rank(), true), 1).unwrap();
    ///     assert_eq!(reports, [None, Some(vec![(0, true), (1, true)])][world.rank()]);
    /// });
    /// ```
    pub fn gather_values<T>(&self, value: &T, root: usize) -> Result<Option<Vec<T>>>
    where
        T: Serialize + DeserializeOwned,
    {
        let _label = self.0.label_calls("gather_values");
        self.gather(&write(value), root)?.map(|all| self.read_all(all)).transpose()
    }

    /// Gives rank `j` the `j`th of the `values` of rank `root`. The others' are not read.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let shard: String = world.scatter_values(&["a.csv".into(), "b.csv".into()], 0).unwrap();
    ///     assert_eq!(shard, ["a.csv", "b.csv"][world.rank()]);
    /// });
    /// ```
    pub fn scatter_values<T>(&self, values: &[T], root: usize) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        let _label = self.0.label_calls("scatter_values");
        let parts: Vec<_> = values.iter().filter(|_| self.rank() == root).map(write).collect();
        let splits: Vec<_> = parts.iter().map(Vec::len).collect();
        self.read(&self.scatter(&parts.concat(), Some(&splits), root)?, root)
    }

    /// As [`send`](Self::send), for a rank that calls [`receive_value`](Self::receive_value).
    ///
    /// ```
    /// halay::testing::run(2, |world| match world.rank() {
    ///     0 => world.send_value("ready", 1).unwrap(),
    ///     _ => assert_eq!(world.receive_value::<String>(0).unwrap(), "ready"),
    /// });
    /// ```
    pub fn send_value<T: Serialize + ?Sized>(&self, value: &T, to: usize) -> Result<()> {
        let bytes = write(value);
        self.pass_bytes(&bytes, self.rank(), to)?;
        if bytes[0] == UNWRITABLE { self.read(&bytes, self.rank()) } else { Ok(()) }
    }

    /// The next value that rank `from` [sends](Self::send_value).
    pub fn receive_value<T: DeserializeOwned>(&self, from: usize) -> Result<T> {
        self.read(&self.pass_bytes(&[], from, self.rank())?, from)
    }

    fn read_all<T: DeserializeOwned>(&self, all: Gathered<u8>) -> Result<Vec<T>> {
        all.parts().enumerate().map(|(from, bytes)| self.read(bytes, from)).collect()
    }

    fn read<T: DeserializeOwned>(&self, bytes: &[u8], from: usize) -> Result<T> {
        let (context, from) = (self.context(), self.context().global(from));
        let (body, author) = (bytes.get(1..).unwrap_or_default(), context.label(from));
        let message = match (bytes.first(), ciborium::from_reader(body)) {
            (Some(&UNWRITABLE), _) => {
                format!("{author} cannot serialise its value: {}", String::from_utf8_lossy(body))
            }
            (_, Ok(value)) => return Ok(value),
            (_, Err(error)) => format!(
                "{} cannot read the value of {author} as {}: {error}; use one type on all ranks",
                context.own_label(),
                std::any::type_name::<T>(),
            ),
        };
        Err(Error::new(ErrorKind::Value, message).blaming(from))
    }
}

fn write<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let mut bytes = vec![WRITTEN];
    match ciborium::into_writer(value, &mut bytes) {
        Ok(()) => bytes,
        Err(error) => [&[UNWRITABLE], error.to_string().as_bytes()].concat(),
    }
}
