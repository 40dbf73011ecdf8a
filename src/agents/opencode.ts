// The opencode plugin that brings each tool call to chiton.

import { connect } from "node:net";

interface Message {
  hook_event_name: "PreToolUse" | "PostToolUse" | "UserPromptSubmit";
  tool_name?: string;
  tool_use_id?: string;
  tool_input?: unknown;
  tool_response?: unknown;
  cwd?: string;
  prompt?: string;
}

interface Call {
  tool: string;
  callID: string;
}

interface Hooks {
  "tool.execute.before"(call: Call, output: { args: unknown }): Promise<void>;
  "tool.execute.after"(call: Call, result: { output?: string }): Promise<void>;
  "chat.message"(input: unknown, output: { parts: { text?: string }[] }): Promise<void>;
}

interface Reply {
  /** The reason, if the call is denied. */
  denial: string | null;
  /** Something for the model to know. */
  news: string | null;
}

async function send(message: Message): Promise<Reply> {
  const reply = await new Promise<string>((resolve, reject) => {
    let text = "";
    const [name, token] = (process.env.CHITON_HOOK_SOCKET ?? "").split(":");
    const socket = connect(token ? { host: "127.0.0.1", port: Number(name) } : { path: `\0${name}` });
    const lines = token ? [token, message] : [message];
    socket.on("connect", () => socket.write(lines.map((line) => `${JSON.stringify(line)}\n`).join("")));
    socket.setEncoding("utf8").on("data", (piece: string) => (text += piece));
    socket.on("error", reject).on("close", () => resolve(text));
  });
  return JSON.parse(reply) as Reply;
}

/** Only a tool call is held up by a failure to reach chiton. */
async function newsAfter(message: Message): Promise<string> {
  const news = (await send(message).catch(() => null))?.news;
  return news ? `\n\n${news}` : "";
}

export async function Chiton({ directory }: { directory: string }): Promise<Hooks> {
  return {
    async "tool.execute.before"({ tool, callID }, { args }) {
      const call = { tool_name: tool, tool_use_id: callID, tool_input: args, cwd: directory };
      const { denial } = await send({ hook_event_name: "PreToolUse", ...call });
      if (denial !== null) throw new Error(denial);
    },
    async "tool.execute.after"({ callID }, result) {
      const news = await newsAfter({ hook_event_name: "PostToolUse", tool_use_id: callID, tool_response: result });
      if (news) result.output = (result.output ?? "") + news;
    },
    async "chat.message"(_input, { parts }) {
      const prompt = parts.map((part) => part.text ?? "").join(" ");
      const last = parts.filter((part) => part.text !== undefined).at(-1);
      if (last) last.text += await newsAfter({ hook_event_name: "UserPromptSubmit", prompt });
    },
  };
}
