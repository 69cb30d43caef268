/** The conversation with one kernel. Its other side is tenzr_lab/notebook/status.py. */

import { type Kernel, KernelMessage } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";

const NAME = "tenzr_lab.status";

export interface Counts {
  text: string;
  details: string[];
}

type News = { counts: Counts | null } | { asked: string[]; dropped: string[] };

export class Link {
  /** Null unless the kernel has tenzr-lab loaded. */
  counts: Counts | null = null;
  readonly changed = new Signal<this, void>(this);

  constructor(readonly kernel: Kernel.IKernelConnection) {
    // After "Run All", a `watch` message would wait behind every cell, so each cell's request says it too.
    // JupyterLab has no hook for a request's metadata.
    const execute = kernel.requestExecute.bind(kernel);
    kernel.requestExecute = (content, disposeOnDone, metadata) =>
      execute(content, disposeOnDone, { ...metadata, [NAME]: true });

    kernel.iopubMessage.connect((_, message) => this.receive(message));
    kernel.statusChanged.connect((_, status) => {
      if (status === "restarting" || status === "autorestarting" || status === "dead") {
        this.update(null);
      }
    });
    kernel.connectionStatusChanged.connect(() => void this.probe());
    void this.probe();
  }

  /**
   * This avoids `createComm`, which would start a subshell. A message there runs IPython's `post_execute` hooks in
   * the middle of a busy cell, where they flush its unfinished figures.
   */
  send(request: "watch" | "show" | "hide"): Kernel.IShellFuture {
    const message = KernelMessage.createMessage<KernelMessage.ICommMsgMsg<"shell">>({
      msgType: "comm_msg",
      channel: "shell",
      username: this.kernel.username,
      session: this.kernel.clientId,
      content: { comm_id: NAME, data: { request } },
    });
    return this.kernel.sendShellMessage(message);
  }

  /** Watch if the comm is there. Asking first runs no code, and keeps a warning out of the kernel's log. */
  private async probe(): Promise<void> {
    if (this.kernel.connectionStatus !== "connected") {
      return;
    }
    try {
      if ((await this.kernel.info).language_info.name === "python") {
        const before = this.counts;
        const { content } = await this.kernel.requestCommInfo({ target_name: NAME });
        if (content.status === "ok" && NAME in content.comms) {
          this.send("watch");
        } else if (content.status === "ok" && this.counts === before) {
          // Counts travel on another channel, and newer ones may have overtaken this reply.
          this.update(null);
        }
      }
    } catch {
      // The kernel restarted or died meanwhile. The next connection asks again.
    }
  }

  private receive(message: KernelMessage.IIOPubMessage): void {
    if (KernelMessage.isCommMsgMsg(message) && message.content.comm_id === NAME) {
      this.hear(message.content.data as unknown as News);
    } else if (KernelMessage.isExecuteInputMsg(message)) {
      // A console on the same kernel may be loading the extension, and its requests carry no mark.
      if (message.parent_header.session !== this.kernel.clientId && message.content.code.includes("tenzr_lab")) {
        void this.probe();
      }
    } else if ((message.header.msg_type as string) === "shutdown_reply") {
      // The only sign of a restart that another window asked for.
      this.update(null);
    }
  }

  private hear(news: News): void {
    if ("counts" in news) {
      this.update(news.counts);
    } else if (news.asked.includes(this.kernel.clientId)) {
      this.send("watch");
    } else if (news.dropped.includes(this.kernel.clientId)) {
      // The answer is still waiting behind another front end's cells, and the inspector is closed.
      this.update(null);
    }
  }

  private update(counts: Counts | null): void {
    if (counts !== this.counts) {
      this.counts = counts;
      this.changed.emit();
    }
  }
}
