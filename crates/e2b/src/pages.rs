//! Reads all the pages of one of the daemon's listings.

use crate::error::Result;

/// The largest page that the daemon's listings return.
pub const PAGE_SIZE: i32 = 1000;

/// Returns the items of every page. `read_page` takes a page's token, and returns the page's items and the
/// next token.
pub async fn read_all<T, Page>(read_page: impl Fn(String) -> Page) -> Result<Vec<T>>
where
    Page: Future<Output = Result<(Vec<T>, String)>>,
{
    let (mut all, mut token) = (Vec::new(), String::new());
    loop {
        let (items, next_token) = read_page(token).await?;
        all.extend(items);
        if next_token.is_empty() {
            return Ok(all);
        }
        token = next_token;
    }
}
