# The types, limits and required fields that KubeRay's CRD gives the part of a RayJob (ray.io/v1) that we use.
# From helm-chart/kuberay-operator/crds/ray.io_rayjobs.yaml at commit 7565a2a7613d50f8b5e50c0a81daf73711bf2465 of
# github.com/kuberay-project/kuberay, by the KubeRay authors, under the Apache License 2.0.
# The whole CRD has 1.4 MB, nearly all of it copies of Kubernetes' pod spec, which the test takes from Kubernetes' own
# schema. Objects are closed here, so a field that is not listed fails until it has been looked up.
$defs:
  text: &text {type: string}
  int32: &int32 {type: integer, minimum: -2147483648, maximum: 2147483647}
  texts: &texts {type: object, additionalProperties: *text}
  closed: &closed {type: object, additionalProperties: false}
  template: &template
    <<: *closed
    properties:
      metadata: {<<: *closed, properties: {labels: *texts}}
      spec: {type: object, required: [containers]}
<<: *closed
properties:
  apiVersion: {const: ray.io/v1}
  kind: {const: RayJob}
  metadata: {type: object}
  spec:
    <<: *closed
    properties:
      activeDeadlineSeconds: *int32
      backoffLimit: *int32
      entrypoint: *text
      shutdownAfterJobFinishes: {type: boolean}
      submitterPodTemplate: *template
      rayClusterSpec:
        <<: *closed
        required: [headGroupSpec]
        properties:
          authOptions: {<<: *closed, properties: {mode: {enum: [disabled, token]}}}
          rayVersion: *text
          headGroupSpec:
            <<: *closed
            required: [template]
            properties: {rayStartParams: *texts, template: *template}
          workerGroupSpecs:
            type: array
            items:
              <<: *closed
              required: [groupName, maxReplicas, minReplicas, template]
              properties:
                groupName: *text
                maxReplicas: *int32
                minReplicas: *int32
                replicas: *int32
                rayStartParams: *texts
                template: *template
