//! A graph with no model in it: calls three back ends at once and joins their answers, under a
//! deadline.
//!
//! ```sh
//! cargo run --example fan_out
//! ```

use std::time::Duration;

use fanin::{Executor, Graph, Plan, Request};
use tokio::time::sleep;

/// Who is asking. Every node can read it, without an edge.
struct User(&'static str);

#[derive(Clone, Debug, PartialEq)]
struct Product {
    name: String,
}

#[derive(Clone, Debug, PartialEq)]
struct Price {
    cents: u32,
}

#[derive(Clone, Debug, PartialEq)]
struct Stock {
    units: u32,
}

#[derive(Clone, Debug, PartialEq)]
struct Page {
    product: Product,
    price: Price,
    stock: Stock,
}

// These three stand in for a database and two services.

async fn catalogue(sku: u32) -> anyhow::Result<Product> {
    sleep(Duration::from_millis(30)).await;
    anyhow::ensure!(sku == 7, "there is no product {sku}");
    Ok(Product { name: "Kettle".into() })
}

async fn pricing(sku: u32, user: &User) -> anyhow::Result<Price> {
    sleep(Duration::from_millis(40)).await;
    Ok(Price { cents: sku * if user.0 == "member" { 400 } else { 500 } })
}

async fn warehouse(sku: u32) -> anyhow::Result<Stock> {
    sleep(Duration::from_millis(50)).await;
    Ok(Stock { units: sku * 2 })
}

fn product_page() -> fanin::Result<Graph> {
    let mut graph = Graph::builder("product page");
    let sku = graph.input_value::<u32>("sku");
    let product = graph.task("catalogue", sku, |sku, _| catalogue(sku));
    let price = graph.task("pricing", sku, async |sku, call| pricing(sku, call.context()?).await);
    let stock = graph.task("warehouse", sku, |sku, _| warehouse(sku));
    let page = graph.task("page", (product, price, stock), async |(product, price, stock), _| {
        Ok(Page { product, price, stock })
    });
    graph.output("page", page);
    graph.build()
}

async fn render(plan: &Plan, sku: u32, user: User, limit: Duration) -> fanin::Result<Page> {
    plan.run(Request::new().value("sku", sku).context(user).timeout(limit)).await?.take("page")
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let executor = Executor::builder().build()?;
    let plan = executor.load(&product_page()?).await?;
    for limit in [500, 45].map(Duration::from_millis) {
        match render(&plan, 7, User("member"), limit).await {
            Ok(page) => println!("within {limit:?}: {page:?}"),
            Err(error) => println!("within {limit:?}: {error}"),
        }
    }
    executor.shutdown().await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_page_takes_as_long_as_its_slowest_back_end_or_fails_at_once() -> anyhow::Result<()> {
    use fanin::ErrorKind::{DeadlineExceeded, KernelFailed};

    let plan = Executor::builder().build()?.load(&product_page()?).await?;
    let timed = async |sku, limit| {
        let start = tokio::time::Instant::now();
        let page = render(&plan, sku, User("member"), Duration::from_millis(limit)).await;
        let page = page.map_err(|error| (error.kind(), error.node().map(str::to_owned)));
        (page, start.elapsed().as_millis())
    };

    let product = Product { name: "Kettle".into() };
    let page = Page { product, price: Price { cents: 2800 }, stock: Stock { units: 14 } };
    assert_eq!(timed(7, 100).await, (Ok(page), 50));
    assert_eq!(timed(7, 45).await, (Err((DeadlineExceeded, Some("warehouse".into()))), 45));
    assert_eq!(timed(8, 100).await, (Err((KernelFailed, Some("catalogue".into()))), 30));
    Ok(())
}
