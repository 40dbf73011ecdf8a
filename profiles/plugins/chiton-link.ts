// What a plugin sends to chiton, and what it gets back.

import { connect } from "node:net";

export interface Message {
  hook_event_name: "PreToolUse" | "PostToolUse" | "PostToolUseFailure" | "UserPromptSubmit" | "Stop";
  session_id?: string;
  agent_id?: string;
  agent_type?: string;
  tool_name?: string;
  tool_use_id?: string;
  tool_input?: unknown;
  tool_response?: unknown;
  cwd?: string;
  prompt?: string;
  permission_mode?: string;
  permission?: Rule[];
}

/** A permission's name, a pattern, and what to do. The last that matches decides. */
export type Rule = [string, string, string];

interface Reply {
  is_allowed?: boolean;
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
export async function newsAfter(message: Message): Promise<string> {
  const news = (await send(message).catch(() => null))?.news;
  return news ? `\n\n${news}` : "";
}

/** Why the call may not run. Null only if chiton has said that it may. */
export async function denialOf(call: Partial<Message>): Promise<string | null> {
  try {
    const reply = await send({ ...call, hook_event_name: "PreToolUse" });
    return reply.is_allowed === true ? null : (reply.denial ?? "chiton gave no decision");
  } catch (error) {
    return `cannot reach chiton: ${String(error)}`;
  }
}
