//! `cofferdam mcp`: one sandbox, as tools for an agent, over standard input and output.
//!
//! No tool changes the policy or writes to the host. Applying changes and granting egress are for the owner.

mod text;
mod tools;

use std::sync::Arc;

use cofferdam_supervisor::Handle;
use cofferdam_wire::{Result, Step};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;

const MAX_CALLS_AT_ONCE: usize = 16;

struct Server {
    sandbox: Arc<Handle>,
    instructions: String,
    calls: Arc<Semaphore>,
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("cofferdam", env!("CARGO_PKG_VERSION")))
            .with_instructions(&self.instructions)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> std::result::Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::ALL.iter().map(|tool| (tool.describe)()).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> std::result::Result<CallToolResponse, ErrorData> {
        let tool = tools::ALL
            .iter()
            .find(|tool| tool.name == request.name)
            .ok_or_else(|| ErrorData::invalid_params("there is no such tool", None))?;
        let (sandbox, turn) = (Arc::clone(&self.sandbox), Arc::clone(&self.calls).acquire_owned().await);
        let called = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            (tool.call)(&sandbox, request.arguments.unwrap_or_default().into())
        });
        Ok(match called.await.map_err(|error| ErrorData::internal_error(error.to_string(), None))? {
            Ok(text) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Err(text) => CallToolResult::error(vec![ContentBlock::text(text.0)]),
        }
        .into())
    }
}

/// What the agent should know before its first call.
fn instructions(sandbox: &Handle) -> Result<String> {
    let facts = sandbox.inspect()?;
    let files = match (facts["workspace_mode"].as_str(), facts["workspace"].as_str()) {
        (Some("review"), Some(path)) => format!(
            "Commands start in {path}. Changes there reach the user only once they have run `cofferdam diff {0}` and `cofferdam apply {0}`.",
            sandbox.title()
        ),
        (Some("write"), Some(path)) => format!(
            "Commands start in {path}. Changes there are the user's own files, so there are no snapshots."
        ),
        (Some("read-only"), Some(path)) => format!("Commands start in {path}, which is read-only."),
        _ => "It has none of the user's files.".into(),
    };
    let hosts = &facts["policy"]["network"]["allow"];
    let hosts = if hosts.as_array().is_none_or(Vec::is_empty) { "nothing".into() } else { hosts.to_string() };
    Ok(format!(
        "These tools work in one Linux sandbox, which keeps its state between calls. {files} Its network reaches {hosts}. Only the user can change that."
    ))
}

/// Returns when the client has gone, or at SIGTERM, SIGINT or SIGHUP. The sandbox is still running.
pub fn serve(name: &str) -> Result<()> {
    let sandbox = Arc::new(Handle::find(name)?.delegated());
    let server = Server {
        instructions: instructions(&sandbox)?,
        sandbox,
        calls: Arc::new(Semaphore::new(MAX_CALLS_AT_ONCE)),
    };
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().step("start the MCP server")?;
    let served = runtime.block_on(async {
        let [terminate, interrupt, hangup] =
            [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()]
                .map(|kind| signal(kind).step("watch signals"));
        let (mut terminate, mut interrupt, mut hangup) = (terminate?, interrupt?, hangup?);
        let session = async {
            server
                .serve(rmcp::transport::stdio())
                .await
                .step("greet the MCP client")?
                .waiting()
                .await
                .step("serve the MCP client")
        };
        tokio::select! {
            ended = session => ended.map(drop),
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
            _ = hangup.recv() => Ok(()),
        }
    });
    // A thread may be waiting for input, or for a command.
    runtime.shutdown_background();
    served
}
