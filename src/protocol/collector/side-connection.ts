import type { Connection } from '../../redis/connection';
import { stopWaitingForReplicas } from './replica-wait';

/** Longer than a claim lasts, so that work which has to be tried again finds the connection open. */
const IDLE_MS = 15_000;

/**
 * A second connection, for work that goes on after the call that began it. On the application's own connection such
 * work could fall into a MULTI, follow a SELECT, or delay calls. This one is open only while there is work, and ends
 * with its client.
 */
export class SideConnection {
  private open: Connection | undefined;
  private idleTimer: NodeJS.Timeout | undefined;
  private isListening = false;

  constructor(
    private readonly parent: Connection,
    private readonly database: number,
  ) {}

  /** Call it for each piece of work. Undefined once the application's client has ended. */
  get(): Connection | undefined {
    if (this.parent.hasEnded) return undefined;
    if (!this.isListening) this.parent.onEnd(() => this.close());
    this.isListening = true;
    clearTimeout(this.idleTimer);
    this.idleTimer = setTimeout(() => this.close(), IDLE_MS).unref();
    this.open ??= this.parent.duplicate(this.database);
    return this.open;
  }

  /** Closes a connection that has failed, since it may not reconnect by itself. The next `get` opens another. */
  discard(failed: Connection): void {
    if (failed === this.open) this.close();
  }

  close(): void {
    clearTimeout(this.idleTimer);
    if (!this.open) return;
    stopWaitingForReplicas(this.open);
    this.open.close();
    this.open = undefined;
  }
}
