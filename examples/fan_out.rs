//! A graph with no model in it: calls three back ends at once and joins their answers, under a
//! deadline. If the warehouse fails or is slow, the page goes out without it.
//!
//! ```sh
//! cargo run --example fan_out
//! ```

use std::time::Duration;

use fanin::{Executor, Graph, Inputs, Plan, Request};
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
    /// `None` if the warehouse has not said.
    stock: Option<Stock>,
}

// These three stand in for a database and two services.

async fn catalogue(sku: u32) -> anyhow::Result<Product> {
    sleep(Duration::from_millis(30)).await;
    anyhow::ensure!(sku < 10, "there is no product {sku}");
    Ok(Product { name: "Kettle".into() })
}

async fn pricing(sku: u32, user: &User) -> anyhow::Result<Price> {
    sleep(Duration::from_millis(40)).await;
    Ok(Price { cents: sku * if user.0 == "member" { 400 } else { 500 } })
}

async fn warehouse(sku: u32) -> anyhow::Result<Stock> {
    sleep(Duration::from_millis(80)).await;
    anyhow::ensure!(sku != 9, "the shelf of product {sku} is offline");
    Ok(Stock { units: sku * 2 })
}

fn product_page() -> fanin::Result<Graph> {
    let mut graph = Graph::builder("product page");
    let sku = graph.input_value::<u32>("sku");
    let product = graph.task("catalogue", sku, |sku, _| catalogue(sku));
    let price = graph.task("pricing", sku, async |sku, call| pricing(sku, call.context()?).await);
    let with_margin = sku.with(|node| node.give_up_before(Duration::from_millis(10)));
    let stock = graph.task("warehouse", with_margin, |sku, _| warehouse(sku));
    let page = graph.task(
        "page",
        (product, price, stock.optional()),
        async |(product, price, stock), _| Ok(Page { product, price, stock }),
    );
    graph.output("page", page);
    graph.build()
}

/// The page, and the errors of the back ends that it has done without.
async fn render(plan: &Plan, sku: u32, limit: Duration) -> fanin::Result<(Page, Vec<String>)> {
    let mut outputs =
        plan.run(Request::new().value("sku", sku).context(User("member")).timeout(limit)).await?;
    Ok((outputs.take("page")?, outputs.failures().iter().map(ToString::to_string).collect()))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let executor = Executor::builder().build()?;
    let plan = executor.load(&product_page()?).await?;
    for (sku, limit) in [(7, 500), (7, 70), (9, 500), (12, 500)] {
        println!("product {sku} within {limit} ms:");
        match render(&plan, sku, Duration::from_millis(limit)).await {
            Ok((page, failures)) => {
                println!("  {page:?}");
                failures.iter().for_each(|failure| println!("  without {failure}"));
            }
            Err(error) => println!("  no page: {error}"),
        }
    }
    executor.shutdown().await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_page_does_without_the_warehouse_but_not_without_the_others() -> anyhow::Result<()> {
    use fanin::ErrorKind::{DeadlineExceeded, KernelFailed};

    let plan = Executor::builder().build()?.load(&product_page()?).await?;
    let timed = async |sku, limit| {
        let start = tokio::time::Instant::now();
        let page = render(&plan, sku, Duration::from_millis(limit)).await;
        let page = page.map(|(page, failures)| (page.price.cents, page.stock, failures.len()));
        (
            page.map_err(|error| (error.kind(), error.node().map(str::to_owned))),
            start.elapsed().as_millis(),
        )
    };

    assert_eq!(timed(7, 100).await, (Ok((2800, Some(Stock { units: 14 }), 0)), 80));
    assert_eq!(timed(7, 70).await, (Ok((2800, None, 1)), 60));
    assert_eq!(timed(9, 100).await, (Ok((3600, None, 1)), 80));
    assert_eq!(timed(7, 35).await, (Err((DeadlineExceeded, Some("pricing".into()))), 35));
    assert_eq!(timed(12, 100).await, (Err((KernelFailed, Some("catalogue".into()))), 30));
    Ok(())
}
