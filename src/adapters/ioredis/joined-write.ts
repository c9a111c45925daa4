import type { Client, PipelineStream } from './internals';

/** Joining stops at this length. A string's length has a limit, and a long one gains nothing from being joined. */
const MOST_JOINED = 65_536;

/**
 * Joins the commands that are sent while it is open into one write, as ioredis does for a pipeline. Node sends one
 * string much faster than the same bytes in pieces.
 *
 * If ioredis has to queue a command, it keeps this stream and writes to it later. So while it is closed, it passes each
 * write on at once.
 */
export class JoinedWrite implements PipelineStream {
  readonly isPipeline = true;
  readonly destination: { readonly redis: Client };
  private text = '';
  isOpen = false;

  /**
   * `containsMulti` must be true for a transaction. When a handoff to another endpoint has cost the application its
   * WATCH, ioredis rejects every command of a stream that has this flag. Without the flag it would reject the MULTI
   * alone, and run the commands after it.
   */
  constructor(
    client: Client,
    readonly containsMulti: boolean,
  ) {
    this.destination = { redis: client };
  }

  write(bytes: string | Buffer): void {
    if (this.isOpen && typeof bytes === 'string' && this.text.length < MOST_JOINED) {
      this.text += bytes;
      return;
    }
    this.flush();
    this.destination.redis.stream!.write(bytes);
  }

  open(): void {
    this.isOpen = true;
  }

  close(): void {
    this.isOpen = false;
    this.flush();
  }

  private flush(): void {
    if (this.text === '') return;
    this.destination.redis.stream!.write(this.text);
    this.text = '';
  }
}
