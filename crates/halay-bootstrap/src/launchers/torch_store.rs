//! PyTorch's `TCPStore`, which torchrun's agent serves. A request is an opcode and its arguments;
//! a string is a 64-bit length and its bytes.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use halay_core::settings::Address;

use super::KEY;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const WAIT: u8 = 6;
const COUNT_KEYS: u8 = 7;
const MAGIC: u32 = 0x3c85_f7ce;
const MAX_VALUE_BYTES: u64 = 32 << 10;

pub fn share(address: &Address, run: &str, text: Option<&str>) -> io::Result<String> {
    let Address::Network(host, port) = address else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let connect = || TcpStream::connect((host.as_str(), *port));
    let mut stream = connect()?;
    // Stores before PyTorch 2.2 have no VALIDATE, and number the other opcodes one lower.
    let shift = u8::from(validate(&mut stream).is_err());
    if shift == 1 {
        stream = connect()?;
    }

    // Each agent counts restarts alone, so the ranks have no number for this attempt.
    let key = string(&format!("/{KEY}/{run}"));
    if let Some(text) = text {
        stream.write_all(&[&[SET - shift][..], &key, &string(text)].concat())?;
    }
    stream.write_all(&[&[WAIT - shift][..], &1u64.to_ne_bytes(), &key].concat())?;
    stream.read_exact(&mut [0])?;
    stream.write_all(&[&[GET - shift][..], &key].concat())?;
    read_string(stream)
}

pub fn read_string(mut from: impl Read) -> io::Result<String> {
    let (mut length, mut text) = ([0; 8], String::new());
    from.read_exact(&mut length)?;
    from.take(u64::from_ne_bytes(length).min(MAX_VALUE_BYTES)).read_to_string(&mut text)?;
    Ok(text)
}

/// An old store reads these nine bytes as a SET of an impossible length, and hangs up at once.
fn validate(stream: &mut TcpStream) -> io::Result<()> {
    stream.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes(), &[COUNT_KEYS; 4]].concat())?;
    stream.read_exact(&mut [0; 4 * 8])
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_that_claims_a_huge_length_is_read_only_up_to_the_limit() {
        assert_eq!(read_string(&string("ticket")[..]).unwrap(), "ticket");
        assert_eq!(read_string(io::repeat(b'x')).unwrap().len() as u64, MAX_VALUE_BYTES);
        assert!(read_string(io::repeat(0xff)).is_err() && read_string(&[1, 2][..]).is_err());
    }
}
