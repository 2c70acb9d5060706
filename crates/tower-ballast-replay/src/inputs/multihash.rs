//! The checksums of STAC's file extension: varint algorithm, varint length, digest.

use std::{fs::File, io, path::Path};

use sha2::Digest;

use crate::{
    blobs::{Blob, each_chunk},
    error::{At, Result},
};

/// Digests may be truncated, but a shorter one than this pins nothing.
const MIN_BYTES: usize = 16;

#[derive(Debug, Clone, Copy)]
enum Algorithm {
    Md5,
    Sha1,
    Sha256,
    Sha512,
    Blake2b(usize),
}

#[derive(Debug, Clone)]
pub(crate) struct Multihash {
    algorithm: Algorithm,
    digest: Vec<u8>,
}

impl Multihash {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let malformed = || {
            let hint = if text.len() == 64 {
                "; for a plain SHA-256, put `1220` in front"
            } else {
                ""
            };
            format!("its `file:checksum` is not a multihash{hint}")
        };
        let bytes = hex::decode(text).map_err(|_| malformed())?;
        let (code, rest) = varint(&bytes).ok_or_else(malformed)?;
        let (_, digest) = varint(rest)
            .filter(|(length, digest)| *length == digest.len())
            .ok_or_else(malformed)?;
        let algorithm = match code {
            0x11 => Algorithm::Sha1,
            0x12 => Algorithm::Sha256,
            0x13 => Algorithm::Sha512,
            0xd5 => Algorithm::Md5,
            0xb201..=0xb240 => Algorithm::Blake2b(code - 0xb200),
            _ => {
                return Err(format!(
                    "its checksum uses algorithm {code:#x}; use SHA-256, SHA-512, BLAKE2b, SHA-1 or MD5"
                ));
            }
        };
        if digest.len() < MIN_BYTES {
            return Err(format!(
                "its checksum has {} bytes; at least {MIN_BYTES} are needed",
                digest.len()
            ));
        }
        Ok(Self {
            algorithm,
            digest: digest.to_vec(),
        })
    }

    /// Whether `blob`, whose bytes are at `path`, has this checksum.
    pub(crate) fn matches(&self, blob: &Blob, path: &Path) -> Result<bool> {
        let file = File::open(path).at(path)?;
        let full = match self.algorithm {
            Algorithm::Sha256 => return Ok(blob.sha256.starts_with(&hex::encode(&self.digest))),
            Algorithm::Md5 => hash::<md5::Md5>(file),
            Algorithm::Sha1 => hash::<sha1::Sha1>(file),
            Algorithm::Sha512 => hash::<sha2::Sha512>(file),
            Algorithm::Blake2b(length) => blake2b(file, length),
        };
        Ok(full.at(path)?.starts_with(&self.digest))
    }
}

fn hash<D: Digest>(file: File) -> io::Result<Vec<u8>> {
    let mut hasher = D::new();
    each_chunk(file, |chunk| {
        hasher.update(chunk);
        Ok(())
    })?;
    Ok(hasher.finalize().to_vec())
}

fn blake2b(mut file: File, length: usize) -> io::Result<Vec<u8>> {
    let mut state = blake2b_simd::Params::new().hash_length(length).to_state();
    io::copy(&mut file, &mut state)?;
    Ok(state.finalize().as_bytes().to_vec())
}

fn varint(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let last = bytes.iter().take(4).position(|byte| byte & 0x80 == 0)?;
    let value = bytes[..=last]
        .iter()
        .rev()
        .fold(0, |value, byte| value << 7 | usize::from(byte & 0x7f));
    Some((value, &bytes[last + 1..]))
}
