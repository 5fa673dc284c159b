//! Reads MNIST and Fashion-MNIST from their IDX files.
//!
//! An IDX file holds two zero bytes, an element type (8 for unsigned bytes), the number of
//! dimensions, each dimension as a big-endian `u32`, and then the elements.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;

pub const SIDE: usize = 28;
pub const PIXELS: usize = SIDE * SIDE;
pub const CLASSES: usize = 10;

/// Bounds the memory that a small gzip file can make us fill. MNIST has 60,000.
const MOST_ITEMS: usize = 1_000_000;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Images and their labels.
pub struct Dataset {
    pixels: Vec<u8>,
    labels: Vec<u8>,
}

impl Dataset {
    /// Reads one part, `train` or `t10k`. An error names the file at fault.
    pub fn load(directory: &Path, part: &str) -> Result<Self, String> {
        let image_path = find(directory, part, Content::Images)?;
        let label_path = find(directory, part, Content::Labels)?;
        let pixels = read(&image_path, Content::Images)?;
        let labels = read(&label_path, Content::Labels)?;
        let (image_path, label_path) = (image_path.display(), label_path.display());
        if pixels.len() != labels.len() * PIXELS {
            let (images, labels) = (pixels.len() / PIXELS, labels.len());
            return Err(format!(
                "{image_path} has {images} images, but {label_path} has {labels} labels"
            ));
        }
        if let Some(label) = labels.iter().find(|&&label| usize::from(label) >= CLASSES) {
            return Err(format!(
                "{label_path}: has label {label}, but there are {CLASSES} classes"
            ));
        }
        Ok(Dataset { pixels, labels })
    }

    pub fn len(&self) -> usize {
        self.labels.len()
    }

    pub fn images(&self, indices: &[usize]) -> impl Iterator<Item = &[u8]> {
        indices.iter().map(|index| &self.pixels[index * PIXELS..][..PIXELS])
    }

    pub fn labels(&self, indices: &[usize]) -> impl Iterator<Item = usize> {
        indices.iter().map(|&index| usize::from(self.labels[index]))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Content {
    Images,
    Labels,
}

impl Content {
    fn name(self) -> &'static str {
        match self {
            Content::Images => "images",
            Content::Labels => "labels",
        }
    }

    fn dimensions(self) -> u8 {
        match self {
            Content::Images => 3,
            Content::Labels => 1,
        }
    }
}

/// Copies of the data differ in whether a dash or a dot comes before `idx`.
fn find(directory: &Path, part: &str, content: Content) -> Result<PathBuf, String> {
    let paths = [("-", ""), ("-", ".gz"), (".", ""), (".", ".gz")].map(|(separator, suffix)| {
        let (name, dimensions) = (content.name(), content.dimensions());
        directory.join(format!("{part}-{name}{separator}idx{dimensions}-ubyte{suffix}"))
    });
    paths.iter().find(|path| path.is_file()).cloned().ok_or_else(|| {
        let path = paths[0].display();
        format!("{path}: not found, gzipped or not; run scripts/fetch-mnist, or pass --data DIR")
    })
}

fn read(path: &Path, content: Content) -> Result<Vec<u8>, String> {
    open(path).and_then(|mut file| parse(&mut file, content)).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => format!("{}: truncated; fetch it again", path.display()),
        _ => format!("{}: {error}", path.display()),
    })
}

/// Goes by the content, since some browsers unpack a download and keep its name.
fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path)?);
    let gzipped = file.fill_buf()?.starts_with(&GZIP_MAGIC);
    Ok(if gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) })
}

fn parse(file: &mut dyn Read, expected: Content) -> io::Result<Vec<u8>> {
    let refuse = |why: String| Err(io::Error::other(why));
    let name = expected.name();
    let found = match read_word(file)? {
        0x0803 => Content::Images,
        0x0801 => Content::Labels,
        _ => return refuse(format!("not an IDX file of {name}")),
    };
    if found != expected {
        return refuse(format!("holds {}, not {name}", found.name()));
    }
    let count = read_word(file)?;
    if !(1..=MOST_ITEMS).contains(&count) {
        return refuse(format!("claims {count} {name}; expected 1 to {MOST_ITEMS}"));
    }
    let mut length = count;
    if expected == Content::Images {
        let (rows, columns) = (read_word(file)?, read_word(file)?);
        if (rows, columns) != (SIDE, SIDE) {
            return refuse(format!("images are {rows}x{columns}, not {SIDE}x{SIDE}"));
        }
        length *= PIXELS;
    }

    // The buffer grows with what is really there, not with what the header claims. Asking for a
    // byte too many finds trailing data, and makes gzip verify its checksum.
    let mut elements = Vec::new();
    file.take(length as u64 + 1).read_to_end(&mut elements)?;
    if elements.len() < length {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    if elements.len() > length {
        return refuse(format!("goes on after the {count} {name} that its header claims"));
    }
    Ok(elements)
}

fn read_word(file: &mut dyn Read) -> io::Result<usize> {
    let mut bytes = [0; 4];
    file.read_exact(&mut bytes)?;
    Ok(u32::from_be_bytes(bytes) as usize)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use flate2::{Compression, bufread::GzEncoder};

    use super::*;

    const IMAGES: &str = "train-images-idx3-ubyte";
    const LABELS: &str = "train-labels-idx1-ubyte";

    fn idx(dimensions: &[u32], elements: &[u8]) -> Vec<u8> {
        let mut file = vec![0, 0, 8, dimensions.len() as u8];
        file.extend(dimensions.iter().flat_map(|dimension| dimension.to_be_bytes()));
        file.extend(elements);
        file
    }

    fn images() -> Vec<u8> {
        idx(&[2, 28, 28], [[11; PIXELS], [22; PIXELS]].as_flattened())
    }

    fn labels() -> Vec<u8> {
        idx(&[2], &[9, 4])
    }

    fn gzip(plain: &[u8]) -> Vec<u8> {
        let mut packed = Vec::new();
        GzEncoder::new(plain, Compression::fast()).read_to_end(&mut packed).unwrap();
        packed
    }

    fn load(files: &[(&str, &[u8])]) -> Result<Dataset, String> {
        let directory = tempfile::tempdir().unwrap();
        for (name, bytes) in files {
            fs::write(directory.path().join(name), bytes).unwrap();
        }
        Dataset::load(directory.path(), "train")
    }

    /// Replaces one file of a good pair.
    #[track_caller]
    fn assert_refused(name: &str, bytes: &[u8], why: &str) {
        let loaded = load(&[(IMAGES, &images()), (LABELS, &labels()), (name, bytes)]);
        let error = loaded.err().expect("the file was accepted");
        assert!(error.contains(name) && error.contains(why), "{error}");
    }

    #[test]
    fn reads_every_naming_gzipped_or_not() {
        for ending in ["-idx#-ubyte", "-idx#-ubyte.gz", ".idx#-ubyte", ".idx#-ubyte.gz"] {
            let image_name = format!("train-images{}", ending.replace('#', "3"));
            let label_name = format!("train-labels{}", ending.replace('#', "1"));
            for pack in [gzip, <[u8]>::to_vec] {
                let (images, labels) = (pack(&images()), pack(&labels()));
                let data = load(&[(&image_name, &images), (&label_name, &labels)]).unwrap();
                assert_eq!(data.len(), 2);
                assert!(data.images(&[1, 0]).eq([[22; PIXELS], [11; PIXELS]]));
                assert!(data.labels(&[1, 0]).eq([4, 9]));
            }
        }
    }

    #[test]
    fn a_missing_file_is_named() {
        let error = load(&[(IMAGES, &images())]).err().unwrap();
        assert!(error.contains(LABELS) && error.contains("fetch-mnist"), "{error}");
    }

    #[test]
    fn truncation_is_found_wherever_it_falls() {
        for file in [labels(), gzip(&labels())] {
            for length in 0..file.len() {
                assert_refused(LABELS, &file[..length], "truncated");
            }
        }
        assert_refused(IMAGES, &images()[..1000], "truncated");
    }

    #[test]
    fn damaged_gzip_is_refused() {
        let mut file = gzip(&images());
        let checksum = file.len() - 8;
        file[checksum] ^= 1;
        assert_refused(IMAGES, &file, "checksum");
    }

    #[test]
    fn swapped_and_foreign_files_are_refused() {
        assert_refused(IMAGES, &labels(), "holds labels, not images");
        assert_refused(LABELS, &images(), "holds images, not labels");
        assert_refused(IMAGES, b"<html>Not found</html>", "not an IDX file");
        assert_refused(LABELS, &idx(&[3], &[1, 2, 3]), "has 3 labels");
        assert_refused(LABELS, &idx(&[2], &[1, 10]), "label 10");
        assert_refused(LABELS, &idx(&[2], &[1, 2, 3]), "goes on after the 2 labels");
    }

    #[test]
    fn absurd_headers_are_refused() {
        assert_refused(IMAGES, &idx(&[u32::MAX, 28, 28], &[]), "claims 4294967295 images");
        assert_refused(IMAGES, &idx(&[0, 28, 28], &[]), "claims 0 images");
        assert_refused(IMAGES, &idx(&[2, u32::MAX, 32], &[]), "4294967295x32, not 28x28");
    }
}
