import type { Pipeline } from './internals';

/** ioredis answers one auto-pipelined call through this. Only the first answer counts. */
type Callback = (error: unknown, reply?: unknown) => void;

/** ioredis keeps the callbacks of an auto-pipeline's calls under a symbol, in the order of the calls. */
function callbacksOf(pipeline: Pipeline): readonly Callback[] {
  const symbol = Object.getOwnPropertySymbols(pipeline).find(
    ({ description }) => description === 'callbacks',
  );
  return symbol ? (pipeline as unknown as Record<symbol, Callback[]>)[symbol]! : [];
}

/**
 * Replaces the map in which ioredis keeps, for each node, the pipeline that it is filling with separate calls under
 * `enableAutoPipelining`.
 */
export class AutoPipelines extends Map<string, Pipeline> {
  /** Replaces ioredis's set of the nodes that have such a pipeline under way. It sends no second one to those. */
  readonly busyNodes = new Set<string>();
  private readonly origins = new WeakMap<Pipeline, { node: string; callbacks: readonly Callback[] }>();

  override set(node: string, pipeline: Pipeline): this {
    this.origins.set(pipeline, { node, callbacks: callbacksOf(pipeline) });
    return super.set(node, pipeline);
  }

  /** Whether ioredis made this pipeline out of separate calls. If not, the application made it. */
  includes(pipeline: Pipeline): boolean {
    return this.origins.has(pipeline);
  }

  /**
   * Undoes ioredis's batching of an auto-pipeline that keyshard has taken over, since one of its calls may now take many
   * round trips. Each call is answered as soon as it ends, and the node's next auto-pipeline may start at once.
   */
  answerCallsSeparately(pipeline: Pipeline): void {
    const origin = this.origins.get(pipeline)!;
    this.busyNodes.delete(origin.node);
    origin.callbacks.forEach((callback, at) => {
      pipeline._queue[at]!.promise.then((reply) => callback(null, reply), callback);
    });
  }
}
