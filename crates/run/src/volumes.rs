//! Finds the volumes that a Run names, and makes those that do not exist yet. A volume and its share of the
//! host's capacity last as long as a Run holds it. The `backend` crate has the volume's disk.

use std::sync::{Arc, Mutex};

use super::Runs;
use super::capacity::Reservation;
use super::weak_map::WeakMap;
use sandboxd_backend::VolumeDisk;
use sandboxd_model::units::format_size;
use sandboxd_model::{Error, Result, RunSpec, lock};

/// The volumes of all owners, by owner and name.
#[derive(Default)]
pub struct Volumes(Mutex<WeakMap<(String, String), Volume>>);

pub struct Volume {
    pub disk: Arc<VolumeDisk>,
    _reservation: Reservation,
}

impl Runs {
    /// Returns the volumes that `spec` names, in its order, and writes their ids and sizes into it. The
    /// volumes of an adopted Run have ids already.
    pub(super) fn acquire_volumes(&self, owner: &str, spec: &mut RunSpec) -> Result<Vec<Arc<Volume>>> {
        let mut volumes = Vec::new();
        for index in 0..spec.volumes.len() {
            let wanted = &spec.volumes[index];
            let (key, size) = ((owner.to_owned(), wanted.name.clone()), spec.volume_size(wanted));
            let mut existing = lock(&self.volumes.0);
            let volume = match existing.get(&key) {
                Some(volume) => volume,
                None => existing.insert(key, self.open_volume(owner, &wanted.id, size)?),
            };
            if wanted.size.is_some_and(|size| size != volume.disk.size) {
                let (name, size) = (&wanted.name, format_size(volume.disk.size));
                let problem =
                    format!("the volume {name} exists with a size of {size}; give that size, or none");
                return Err(Error::invalid(&format!("volumes[{index}].size_bytes"), problem));
            }
            spec.volumes[index].id.clone_from(&volume.disk.id);
            spec.volumes[index].size = Some(volume.disk.size);
            volumes.push(volume);
        }
        Ok(volumes)
    }

    /// Reserves space on the state disk for `owner`, until the returned value is dropped. It is for a file
    /// that is about to be allocated, and fails if the file would take space that is promised to others.
    pub fn reserve_disk_space(&self, owner: &str, size: u64) -> Result<impl Send + use<>> {
        self.capacity.reserve_disk_for(size, Some(self.requester(owner)))
    }

    fn open_volume(&self, owner: &str, id: &str, size: u64) -> Result<Volume> {
        let _reservation = match id {
            "" => self.capacity.reserve_disk_for(size, Some(self.requester(owner)))?,
            _ => self.capacity.reserve_existing_disk(size, owner),
        };
        Ok(Volume { disk: Arc::new(self.backends.volume_disk(id, size)), _reservation })
    }
}
