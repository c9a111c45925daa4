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

  /**
   * For a pipeline that keyshard has taken over. If it is made of separate calls, each is answered as soon as it ends,
   * and later calls need not wait for them: through keyshard, one of them may take many round trips. False for a
   * pipeline of the application's own.
   */
  separate(pipeline: Pipeline): boolean {
    const origin = this.origins.get(pipeline);
    if (!origin) return false;
    this.busyNodes.delete(origin.node);
    origin.callbacks.forEach((callback, at) => {
      pipeline._queue[at]!.promise.then((reply) => callback(null, reply), callback);
    });
    return true;
  }
}
