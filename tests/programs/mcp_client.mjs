// A client on the official SDK that calls each tool. Its arguments are a revision or `legacy`, and the server's command or URL.

import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const [era, command, ...args] = process.argv.slice(2);
const versionNegotiation = { mode: era === "legacy" ? era : { pin: era } };
const client = new Client({ name: "test", version: "1.0.0" }, { capabilities: { elicitation: {} }, versionNegotiation });
client.setRequestHandler("elicitation/create", async () => ({ action: "accept", content: { sure: true } }));
const isRemote = command.startsWith("http:");
await client.connect(isRemote ? new StreamableHTTPClientTransport(new URL(command)) : new StdioClientTransport({ command, args, env: process.env }));
for (const { name } of (await client.listTools()).tools) {
  console.log(JSON.stringify(await client.callTool({ name })));
}
await client.close();
